//! The `[[rate]]` tables, which make one layer, so that all are charged or none is. Those that
//! degrade make a second, as a request that they refuse goes on and must still count in the first.

use std::sync::Arc;

use http::request::Parts;

use super::compiled::{Compiled, MAX_RULES_ON_A_PATH, Mistake, at, priority, set, when};
use crate::error::{ConfigError, require};
use crate::http::quota_headers::QuotaHeaders;
use crate::key::plans::Plans;
use crate::key::value::ABSENT_TEXT;
use crate::quota::{Algorithm, Quota};
use crate::rate::layer::RateLimitLayer;
use crate::rate::limit::Limit;
use crate::rules::paths::Index;
use crate::rules::schema;
use crate::rules::schema::{Count, Headers, RateRule, Rules};
use crate::rules::values::Rate;

impl RateRule {
    fn quota(&self, rate: Rate) -> Quota {
        let mut quota = rate.quota();
        if rate == Rate::Unlimited {
            return quota;
        }
        quota = set(quota, self.algorithm, |quota, algorithm| {
            quota.algorithm(match algorithm {
                schema::Algorithm::TokenBucket => Algorithm::TokenBucket,
                schema::Algorithm::FixedWindow => Algorithm::FixedWindow,
                schema::Algorithm::AnchoredWindow => Algorithm::AnchoredWindow,
                schema::Algorithm::SlidingLog => Algorithm::SlidingLog,
                schema::Algorithm::SlidingWindow => Algorithm::SlidingWindow,
            })
        });
        // A burst of 1 with a wait is pacing, under which a request may cost more than 1.
        quota = match (self.burst.map(|burst| burst.0), self.max_wait) {
            (Some(1), Some(wait)) if self.algorithm.is_none() => quota.paced(wait.0),
            (burst, wait) => {
                set(set(quota, burst, Quota::burst), wait, |quota, wait| quota.max_wait(wait.0))
            }
        };
        quota = set(quota, self.slots, Quota::slots);
        quota = set(quota, self.queue, Quota::queue);
        quota = set(quota, self.billing_day, Quota::billing_day);
        set(quota, self.utc_offset, |quota, offset| quota.utc_offset_minutes(offset.0.0))
    }
}

/// `None` for what a server might read as any number. Longer text may have been cut short.
fn stated_cost(text: &str) -> Option<u64> {
    let number = if text == ABSENT_TEXT { 0.0 } else { text.trim().parse::<f64>().ok()? };
    (text.len() < 64 && !number.is_nan()).then_some(number.ceil() as u64)
}

impl Compiled {
    fn limit(&mut self, rule: &RateRule) -> Result<Limit, ConfigError> {
        self.register(&rule.head())?;
        require(
            rule.plan_by.is_some() == rule.plans.is_some(),
            "plans and plan_by go together; add the other",
        )?;
        let mut plans = Plans::from(rule.quota(rule.quota.0));
        if let Some((source, named)) = rule.plan_by.as_ref().zip(rule.plans.as_ref()) {
            let by_name = Plans::by(source.0.key(&self.client, &rule.paths)?)
                .otherwise(rule.quota(rule.quota.0));
            plans = named
                .iter()
                .fold(by_name, |plans, (name, rate)| plans.plan(name, rule.quota(rate.0)));
        }
        let mut limit =
            Limit::new(&rule.name, plans).on_store_failure(self.on_failure(rule.on_failure));
        limit = set(limit, rule.head().key(&self.client)?, Limit::by);

        // The client may say what it sends, so it can raise its cost and never lower it.
        let least = rule.cost.map_or(1, |cost| cost.0);
        let source = rule
            .cost_from
            .as_ref()
            .map(|source| source.0.key(&self.client, &rule.paths))
            .transpose()?;
        let stated = move |request: &Parts| {
            source.as_ref().map_or(Some(0), |source| stated_cost(&source.text(request)?))
        };
        if rule.cost.is_some() || rule.cost_from.is_some() {
            limit = limit.cost(move |request| stated(request).unwrap_or(u64::MAX).max(least));
        }
        limit = (rule.keep_for.iter().flatten())
            .fold(limit, |limit, (level, share)| limit.keep_for((*level).into(), share.0.share()));
        limit = set(limit, rule.ban, |limit, ban| limit.ban(ban.0));
        limit = set(limit, rule.adaptive_floor, |limit, floor| limit.adaptive(floor.0));
        limit = set(limit, rule.max_keys, Limit::max_keys);
        limit = set(limit, rule.max_waiting, Limit::max_waiting);
        limit = when(limit, Some(rule.count == Some(Count::Failures)), Limit::count_failures);
        limit = when(limit, rule.metered, Limit::metered);
        limit = when(limit, rule.shadow, Limit::shadow);
        Ok(when(limit, rule.hidden, Limit::hidden))
    }

    pub(super) fn add_rates(
        &mut self,
        rules: &Rules,
        old: Option<&Self>,
        degrading: bool,
    ) -> Result<(), Mistake> {
        let mut limits = Vec::new();
        for (number, rule) in rules.rate.iter().enumerate() {
            if (rule.degrade == Some(true)) == degrading {
                limits.push((rule, self.limit(rule).map_err(at("rate", number))?));
            }
        }
        if limits.is_empty() {
            return Ok(());
        }
        let old = old
            .and_then(|old| old.rates[usize::from(degrading)].as_ref())
            .map(RateLimitLayer::stack);
        // Old and new rules decide side by side for a moment, and must lock limits in one order.
        limits.sort_by_key(|(rule, ..)| &rule.name);
        let (mut builder, mut index) = (
            self.hooked(RateLimitLayer::builder()).site(self.site.clone()).priority(priority),
            Index::default(),
        );
        for (rule, limit) in limits {
            index.add(&rule.methods, &rule.paths);
            builder = builder.limit(limit);
        }
        let is_bounded = index.most_matches() <= MAX_RULES_ON_A_PATH;
        require(
            is_bounded,
            "over 64 rate rules can apply to one path; merge some, or narrow their paths",
        )
        .map_err(at("rate", 0))?;

        let exposes_decision = rules.expose_decision.filter(|_| self.rates[0].is_none());
        builder = when(builder, exposes_decision, |builder| builder.expose_decision()).headers(
            match rules.headers {
                None | Some(Headers::Ietf) => QuotaHeaders::Ietf,
                Some(Headers::IetfDraft12) => QuotaHeaders::IetfDraft12,
                Some(Headers::Legacy) => QuotaHeaders::Legacy,
                Some(Headers::None) => QuotaHeaders::None,
            },
        );
        builder.settings.lineage.selector =
            Some(Arc::new(move |request: &Parts| index.find(&request.method, request.uri.path())));
        builder.settings.lineage.predecessor = old.clone();
        let layer = builder.build().map_err(|error| {
            let is_named =
                |rule: &RateRule| error.to_string().starts_with(&format!("limit {:?}:", rule.name));
            Mistake {
                section: "rate",
                index: rules.rate.iter().position(is_named).unwrap_or(0),
                error,
            }
        })?;
        let (stack, predecessor) = (layer.stack(), old.as_ref().map(Arc::downgrade));
        self.commits.push(Box::new(move || {
            predecessor.iter().filter_map(|old| old.upgrade()).for_each(|old| stack.take_over(&old))
        }));
        self.rates[usize::from(degrading)] = Some(layer.clone());
        self.add_gate(layer, None);
        Ok(())
    }
}
