//! From rules to gates, keeping the state of the limits that were there before.

use std::collections::HashMap;
use std::sync::Arc;

use http::request::Parts;
use http::{HeaderValue, Response, StatusCode, header};

use super::site;
use crate::breaker::layer::CircuitBreakerLayer;
use crate::clock::{Clock, nanos};
use crate::concurrency::layer::ConcurrencyLimitLayer;
use crate::error::{ConfigError, require};
use crate::gate::builder::{Buildable, Builder};
use crate::gate::common::Options;
use crate::gate::gate::Gate;
use crate::http::answer::Answers;
use crate::http::grpc;
use crate::key::client_ip::{ClientIp, Ranges};
use crate::pressure::layer::PressureLayer;
use crate::priority::Priority;
use crate::rate::charge::Site;
use crate::rate::layer::RateLimitLayer;
use crate::rules::paths::{Index, Matches, Pattern};
use crate::rules::schema::{Head, Level, Rules};
use crate::rules::sequence::AnyGate;
use crate::rules::values::{List, Text};

pub(super) const MAX_RULES: usize = 5_000;
/// Each rule that applies to a request holds a lock and a stack frame while it is decided.
pub(super) const MAX_RULES_ON_A_PATH: usize = 64;

/// What is wrong, and in which table.
pub(crate) struct Mistake {
    pub(crate) section: &'static str,
    pub(crate) index: usize,
    pub(crate) error: ConfigError,
}

pub(super) fn at(section: &'static str, index: usize) -> impl FnOnce(ConfigError) -> Mistake {
    move |error| Mistake { section, index, error }
}

/// What a rule does with a request that it turns away.
pub(crate) struct Refusing {
    pub(crate) answers: Arc<Answers>,
    pub(crate) degrades: bool,
}

/// Picks requests for an exemption or a priority.
pub(super) struct Favour {
    pub(super) paths: List<Text<Pattern>>,
    pub(super) addresses: Option<Ranges>,
    /// `None` for an exemption.
    pub(super) priority: Option<Priority>,
}

/// A change to state that the old rules share. It is made only once the new ones are whole.
type Commit = Box<dyn Fn() + Send + Sync>;

pub(crate) struct Compiled {
    pub(super) rules: Rules,
    pub(super) site: Site,
    pub(super) client: ClientIp,
    pub(super) favours: (Index, Vec<Favour>),
    pub(super) pressure: Option<PressureLayer>,
    /// Pressure, breakers, the rates, then concurrency limits: the order of a request's way.
    pub(crate) gates: Vec<Box<dyn AnyGate>>,
    pub(super) index: Index,
    /// The rate rules that refuse, and those that degrade.
    pub(super) rates: [Option<RateLimitLayer>; 2],
    pub(super) hooks: Options<Parts>,
    pub(super) breakers: HashMap<String, CircuitBreakerLayer>,
    pub(super) pools: HashMap<String, ConcurrencyLimitLayer>,
    pub(crate) refusing: HashMap<String, Refusing>,
    pub(crate) jitter: u64,
    pub(super) commits: Vec<Commit>,
}

impl From<Level> for Priority {
    fn from(level: Level) -> Self {
        [Self::Low, Self::Normal, Self::High, Self::Critical][level as usize]
    }
}

/// The rules leave a request's priority in its extensions, where an application may put one too.
pub(crate) fn priority(request: &Parts) -> Priority {
    request.extensions.get().copied().unwrap_or_default()
}

impl Compiled {
    pub(crate) fn new(
        rules: &Rules,
        old: Option<&Self>,
        clock: &Clock,
        hooks: &Options<Parts>,
    ) -> Result<Self, Mistake> {
        let count = rules.rate.len() + rules.concurrency.len() + rules.breaker.len();
        require(
            count > 0 || rules.pressure.is_some(),
            "there are no rules; add a [[rate]] or a [[concurrency]]",
        )
        .map_err(at("", 0))?;
        let all = count + rules.exempt.len() + rules.priority.len();
        require(all <= MAX_RULES, "there are over 5,000 rules; use fewer").map_err(at("", 0))?;
        let mut compiled = Self {
            rules: rules.clone(),
            site: site::site(rules, old, clock).map_err(at("redis", 0))?,
            client: site::client(rules.client_ip.as_ref()).map_err(at("client_ip", 0))?,
            favours: Default::default(),
            pressure: None,
            gates: Vec::new(),
            index: Index::default(),
            rates: Default::default(),
            hooks: hooks.for_inner_gates(),
            breakers: HashMap::new(),
            pools: HashMap::new(),
            refusing: HashMap::new(),
            jitter: rules.retry_jitter.map_or(0, |jitter| nanos(jitter.0)),
            commits: Vec::new(),
        };
        compiled.add_favours(rules)?;
        compiled.add_pressure(old).map_err(at("pressure", 0))?;
        for (index, rule) in rules.breaker.iter().enumerate() {
            compiled.add_breaker(rule, old).map_err(at("breaker", index))?;
        }
        compiled.add_rates(rules, old, false)?;
        compiled.add_rates(rules, old, true)?;
        for (index, rule) in rules.concurrency.iter().enumerate() {
            compiled.add_concurrency(rule, old).map_err(at("concurrency", index))?;
        }
        Ok(compiled)
    }

    pub(crate) fn commit(&self) {
        self.commits.iter().for_each(|commit| commit());
    }

    /// Gives a rule's layer the closures of the layer that holds the rules.
    pub(super) fn hooked<L: Buildable<Request = Parts>>(
        &self,
        mut builder: Builder<L>,
    ) -> Builder<L> {
        builder.options = self.hooks.for_inner_gates();
        builder.clock(self.site.clock.clone())
    }

    pub(super) fn add_gate(&mut self, gate: impl AnyGate + 'static, head: Option<&Head<'_>>) {
        let (all_methods, all_paths) = Default::default();
        self.index.add(
            head.map_or(&all_methods, |head| head.methods),
            head.map_or(&all_paths, |head| head.paths),
        );
        self.gates.push(Box::new(gate));
    }

    pub(super) fn add_favours(&mut self, rules: &Rules) -> Result<(), Mistake> {
        let (index, favours) = &mut self.favours;
        for (number, rule) in rules.exempt.iter().enumerate() {
            let is_narrow =
                !rule.methods.is_empty() || !rule.paths.is_empty() || rule.addresses.is_some();
            let addresses =
                require(is_narrow, "it would exempt everything; give methods, paths or addresses")
                    .and_then(|()| {
                        rule.addresses.as_ref().map(|ranges| Ranges::parse(&ranges.0)).transpose()
                    });
            favours.push(Favour {
                paths: rule.paths.clone(),
                addresses: addresses.map_err(at("exempt", number))?,
                priority: None,
            });
            index.add(&rule.methods, &rule.paths);
        }
        for rule in &rules.priority {
            favours.push(Favour {
                paths: rule.paths.clone(),
                addresses: None,
                priority: rule.level.map(Into::into),
            });
            index.add(&rule.methods, &rule.paths);
        }
        Ok(())
    }

    pub(super) fn add_pressure(&mut self, old: Option<&Self>) -> Result<(), ConfigError> {
        let Some(settings) = &self.rules.pressure else { return Ok(()) };
        let mut builder = self.hooked(PressureLayer::builder()).priority(priority);
        builder = set(builder, settings.max_delay, |builder, delay| builder.max_delay(delay.0));
        builder = set(builder, settings.max_cpu, |builder, cpu| builder.max_cpu(cpu.0.share()));
        let kept = old
            .filter(|old| old.rules.pressure == self.rules.pressure)
            .and_then(|old| old.pressure.clone());
        let layer = kept.map_or_else(|| builder.build(), Ok)?;
        self.pressure = Some(layer.clone());
        self.add_gate(layer, None);
        Ok(())
    }

    /// Takes a rule's name, and notes how it refuses.
    pub(super) fn register(&mut self, head: &Head<'_>) -> Result<(), ConfigError> {
        let status = |code: u16, least| {
            let status = StatusCode::from_u16(code).ok().filter(|_| (least..600).contains(&code));
            status.ok_or_else(|| ConfigError::new(format!("status must be from {least} to 599")))
        };
        require(
            head.grpc_code.is_none_or(|code| (1..=grpc::LAST_CODE).contains(&code)),
            "grpc_code must be from 1 to 16",
        )?;
        require(
            head.fallback.is_none() || head.degrade != Some(true),
            "fallback and degrade exclude each other; remove one",
        )?;
        let mut answers = Answers {
            status: head.status.map(|code| status(code, 400)).transpose()?,
            grpc_code: head.grpc_code,
            hook: None,
        };
        if let Some(fallback) = head.fallback {
            let kind = HeaderValue::try_from(
                fallback.content_type.as_deref().unwrap_or("text/plain; charset=utf-8"),
            );
            let kind = kind.map_err(|_| ConfigError::new("fallback has a content_type that is no header value; write it like \"application/json\""))?;
            let mut response = Response::new(bytes::Bytes::from(fallback.text.clone()));
            *response.status_mut() = status(fallback.status.unwrap_or(200), 200)?;
            response.headers_mut().insert(header::CONTENT_TYPE, kind);
            // A cache must not go on serving it once the limit has passed.
            response
                .headers_mut()
                .insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
            answers.hook = Some(Arc::new(move |_, _| response.clone()));
        }
        let refusing = Refusing { answers: answers.into(), degrades: head.degrade == Some(true) };
        let is_new = self.refusing.insert(head.name.to_lowercase(), refusing).is_none();
        require(is_new, "another rule has this name, letter case aside; rename one")
    }

    pub(crate) fn is_of(&self, rules: &Rules) -> bool {
        self.rules == *rules
    }

    /// Gives an exempt request the extensions that handlers may ask for.
    pub(crate) fn let_pass(&self, request: &mut Parts) {
        self.rates.iter().flatten().for_each(|rates| rates.let_pass(request));
    }

    /// The gates that a request must pass, or `None` if it is exempt. It gets its priority on the way.
    pub(crate) fn route(&self, request: &mut Parts) -> Option<Matches> {
        let (index, favours) = &self.favours;
        let applies = |favour: &&Favour| {
            let is_within = |ranges: &Ranges| {
                self.client.certainly_of(request).is_some_and(|address| ranges.contains(address))
            };
            (favour.paths.is_empty()
                || favour.paths.0.iter().any(|pattern| pattern.0.is_exactly(request.uri.path())))
                && favour.addresses.as_ref().is_none_or(is_within)
        };
        let mut found = index.find(&request.method, request.uri.path());
        // The index ignores letter case, but `options` is not the method `OPTIONS`.
        found.retain(|_| {
            !request.method.as_str().contains(|letter: char| letter.is_ascii_lowercase())
        });
        match found.into_iter().map(|number| &favours[number as usize]).find(applies) {
            Some(Favour { priority: None, .. }) => return None,
            Some(Favour { priority: Some(priority), .. }) => {
                _ = request.extensions.insert(*priority)
            }
            None => {}
        }
        Some(self.index.find(&request.method, request.uri.path()))
    }

    /// Whether a limit of the old rules would count by the same keys and in the same place.
    pub(super) fn counts_like(&self, old: &Self) -> bool {
        self.rules.client_ip == old.rules.client_ip && self.rules.redis == old.rules.redis
    }
}

/// Applies an optional key to a builder.
pub(super) fn set<B, T>(builder: B, value: Option<T>, apply: impl FnOnce(B, T) -> B) -> B {
    match value {
        Some(value) => apply(builder, value),
        None => builder,
    }
}

pub(super) fn when<B>(builder: B, flag: Option<bool>, apply: impl FnOnce(B) -> B) -> B {
    if flag == Some(true) { apply(builder) } else { builder }
}
