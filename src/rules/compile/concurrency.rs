//! The `[[concurrency]]` tables.

use std::time::Duration;

use super::compiled::{Compiled, priority, set, when};
use crate::concurrency::adaptive::aimd::Aimd;
use crate::concurrency::adaptive::bbr::controller::Bbr;
use crate::concurrency::adaptive::gradient::Gradient;
use crate::concurrency::layer::ConcurrencyLimitLayer;
use crate::error::{ConfigError, require};
use crate::gate::builder::Builder;
use crate::key::plans::Plans;
use crate::rules::keys::Source;
use crate::rules::schema::{ConcurrencyRule, Controller, Queue};
use crate::rules::values::{Size, Text};

impl Size {
    fn fixed(self) -> Option<u32> {
        if let Self::Fixed(limit) = self { Some(limit) } else { None }
    }
}

impl ConcurrencyRule {
    /// With a key, `limit` is each key's and `total` is everyone's.
    fn total(&self) -> Option<Size> {
        if self.key.is_empty() { Some(self.limit.0) } else { self.total.map(|total| total.0) }
    }

    /// All that cannot change under a running limiter.
    fn frame(&self) -> Self {
        let blank =
            |size: Text<Size>| Text(size.0.fixed().map_or(Size::Adaptive, |_| Size::Fixed(0)));
        let reads_paths = (self.key.0.iter().chain(&self.key_absent).chain(&self.plan_by))
            .any(|source| matches!(source.0, Source::Route | Source::Param(_)));
        Self {
            methods: Default::default(),
            paths: if reads_paths { self.paths.clone() } else { Default::default() },
            limit: blank(self.limit),
            total: Some(blank(self.total.unwrap_or(Text(Size::Fixed(0))))),
            // Each key's adaptive limiter has a queue of its own.
            queue: self
                .queue
                .clone()
                .filter(|_| !self.key.is_empty() && self.limit.0 == Size::Adaptive),
            plans: self
                .plans
                .as_ref()
                .map(|plans| plans.keys().map(|name| (name.clone(), 0)).collect()),
            status: None,
            grpc_code: None,
            degrade: None,
            fallback: None,
            ..self.clone()
        }
    }
}

impl Compiled {
    fn pool(&self, rule: &ConcurrencyRule) -> Result<Builder<ConcurrencyLimitLayer>, ConfigError> {
        let (key, total) = (rule.head().key(&self.client)?, rule.total());
        let adapts = total == Some(Size::Adaptive) || rule.limit.0 == Size::Adaptive;
        require(
            key.is_some() || rule.total.is_none(),
            "total is for a rule with a key; use limit alone",
        )?;
        require(
            rule.total.is_none() || rule.limit.0 != Size::Adaptive,
            "an adaptive limit for each key has no total; put that in a rule of its own",
        )?;
        require(adapts || rule.controller.is_none(), "controller needs limit = \"adaptive\"")?;
        require(
            rule.plan_by.is_some() == rule.plans.is_some()
                && (rule.plans.is_none() || (key.is_some() && rule.limit.0 != Size::Adaptive)),
            "plans and plan_by go together, with a key and a limit that is a number",
        )?;
        let mut builder = self
            .hooked(ConcurrencyLimitLayer::builder(total.and_then(Size::fixed)))
            .name(&rule.name)
            .priority(priority);
        builder = match rule.controller.or(adapts.then_some(Controller::Bbr)) {
            None => {
                builder.site(self.site.clone()).on_store_failure(self.on_failure(rule.on_failure))
            }
            Some(Controller::Bbr) => builder.controller(Bbr::default),
            Some(Controller::Gradient) => builder.controller(Gradient::default),
            Some(Controller::Aimd) => builder.controller(Aimd::default),
        };
        builder = match (key, rule.limit.0) {
            (None, _) => builder,
            (Some(key), Size::Adaptive) => builder.adaptive_by(key),
            (Some(key), Size::Fixed(limit)) => {
                let by = rule
                    .plan_by
                    .as_ref()
                    .map(|source| source.0.key(&self.client, &rule.paths))
                    .transpose()?;
                let plans = by.map_or(limit.into(), |by| Plans::by(by).otherwise(limit));
                let plans = rule
                    .plans
                    .iter()
                    .flatten()
                    .fold(plans, |plans, (name, limit)| plans.plan(name, *limit));
                when(builder.per_key(key, plans), rule.shadow, Builder::shadow_per_key)
            }
        };
        builder = set(builder, rule.weight, |builder, weight| builder.weight(move |_| weight));
        builder = when(builder, rule.release_at_head, Builder::release_at_head);
        builder = when(builder, rule.shadow, Builder::shadow_total);
        Ok(set(builder, rule.queue.as_ref(), |builder, queue| {
            let Queue { length, max_wait, backlog_after, backlog_max_wait } = queue;
            let or_tenth =
                |span: &Option<Text<Duration>>| span.map_or(max_wait.0 / 10, |span| span.0);
            let sheds = Some(backlog_after.is_some() || backlog_max_wait.is_some());
            when(builder.queue(*length, max_wait.0), sheds, |builder| {
                builder.shed_backlog(or_tenth(backlog_after), or_tenth(backlog_max_wait))
            })
        }))
    }

    pub(super) fn add_concurrency(
        &mut self,
        rule: &ConcurrencyRule,
        old: Option<&Self>,
    ) -> Result<(), ConfigError> {
        self.register(&rule.head())?;
        let is_same = |old: &&Self| {
            self.counts_like(old)
                && old
                    .rules
                    .concurrency
                    .iter()
                    .any(|old| old.name == rule.name && old.frame() == rule.frame())
        };
        let layer = match old.filter(is_same).and_then(|old| old.pools.get(&rule.name)) {
            None => self.pool(rule)?.build()?,
            Some(running) => {
                let (limiter, wanted) = (running.limiter(), self.pool(rule)?.build()?.limiter());
                self.commits.push(Box::new(move || limiter.take_limits_from(&wanted)));
                running.clone()
            }
        };
        self.pools.insert(rule.name.clone(), layer.clone());
        self.add_gate(layer, Some(&rule.head()));
        Ok(())
    }
}
