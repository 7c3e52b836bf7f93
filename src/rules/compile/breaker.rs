//! The `[[breaker]]` tables.

use std::time::Duration;

use super::compiled::{Compiled, set, when};
use crate::breaker::circuit::Thresholds;
use crate::breaker::layer::CircuitBreakerLayer;
use crate::error::{ConfigError, require};
use crate::gate::builder::Builder;
use crate::rules::schema::BreakerRule;

impl Compiled {
    pub(super) fn add_breaker(
        &mut self,
        rule: &BreakerRule,
        old: Option<&Self>,
    ) -> Result<(), ConfigError> {
        self.register(&rule.head())?;
        require(
            rule.slow_rate.is_none() || rule.slow_call.is_some(),
            "slow_rate needs slow_call, which says how long is slow",
        )?;
        require(
            rule.status.is_none() && rule.grpc_code.is_none(),
            "an open breaker answers 503, or gRPC 14; for another answer, use fallback",
        )?;
        let defaults = Thresholds::default();
        let window = rule.window.map_or(Duration::from_nanos(defaults.window), |window| window.0);
        let slow_rate = rule.slow_rate.map_or(defaults.failure_rate, |rate| rate.0.share());

        let mut builder = self.hooked(CircuitBreakerLayer::builder()).name(&rule.name);
        builder = builder.window(window, rule.min_calls.unwrap_or(defaults.min_calls));
        builder = set(builder, rule.head().key(&self.client)?, Builder::by);
        builder =
            set(builder, rule.failure_rate, |builder, rate| builder.failure_rate(rate.0.share()));
        builder =
            set(builder, rule.slow_call, |builder, slow| builder.slow_calls(slow.0, slow_rate));
        builder = set(builder, rule.open_for, |builder, span| builder.open_for(span.0));
        builder = set(builder, rule.probes, Builder::probes);
        builder = when(builder, rule.open_on_limiting, Builder::open_on_limiting);

        let unchanged = old.filter(|old| self.counts_like(old) && old.rules.breaker.contains(rule));
        let layer = unchanged
            .and_then(|old| old.breakers.get(&rule.name).cloned())
            .map_or_else(|| builder.build(), Ok)?;
        self.breakers.insert(rule.name.clone(), layer.clone());
        self.add_gate(layer, Some(&rule.head()));
        Ok(())
    }
}
