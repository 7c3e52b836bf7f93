//! Snapshots as `metrics`. Every label is a name from the set-up or a reason, so they are bounded.

use metrics::{counter, gauge, histogram};

use super::histogram::Histogram;
use super::snapshot::Snapshot;
use crate::breaker::circuit::BreakerState;
use crate::rejection::Reason;

pub(super) fn forward_waits(layer: &str, waits: &Histogram) {
    waits.forward_to(|| histogram!("weir_wait_seconds", "layer" => layer.to_owned()));
}

pub(super) fn publish(layer: &str, snapshot: &Snapshot) {
    let of_layer = [("layer", layer.to_owned())];
    counter!("weir_admitted_total", &of_layer).absolute(snapshot.admitted);
    gauge!("weir_refusal_ratio", &of_layer).set(snapshot.refusal_ratio);
    gauge!("weir_alert_firing", &of_layer).set(u8::from(snapshot.is_alerting));

    for limit in &snapshot.limits {
        let labels = [("layer", layer.to_owned()), ("limit", limit.name.clone())];
        // A counter that first appears above zero hides its first rise from `rate`.
        let usual = if limit.breaker.is_some() {
            Reason::BreakerOpen
        } else if limit.in_flight.is_some() {
            Reason::TooManyInFlight
        } else {
            Reason::RateLimited
        };
        for (reason, count) in [(usual, 0)].iter().chain(&limit.refused) {
            let labels = [&labels[..], &[("reason", reason.as_str().to_owned())]].concat();
            counter!("weir_refused_total", &labels).absolute(*count);
        }
        counter!("weir_shadow_refused_total", &labels).absolute(limit.shadow_refused);
        counter!("weir_keys_evicted_total", &labels).absolute(limit.keys_evicted);
        gauge!("weir_keys", &labels).set(limit.keys_held as f64);
        gauge!("weir_waiting", &labels).set(limit.waiting as f64);
        if let Some(in_flight) = limit.in_flight {
            gauge!("weir_in_flight", &labels).set(in_flight as f64);
        }
        match limit.breaker {
            Some(state) => gauge!("weir_breaker_open", &labels).set(match state {
                BreakerState::Closed => 0.0,
                BreakerState::HalfOpen => 0.5,
                BreakerState::Open => 1.0,
            }),
            None => gauge!("weir_limit", &labels)
                .set(limit.limit.map_or(f64::INFINITY, |limit| limit as f64)),
        }
    }

    if let Some((worked, failed)) = snapshot.reloads {
        counter!("weir_reloads_total", &of_layer).absolute(worked);
        counter!("weir_reload_failures_total", &of_layer).absolute(failed);
    }
    if let Some(store) = &snapshot.store {
        gauge!("weir_store_up", &of_layer).set(u8::from(store.is_up));
        gauge!("weir_store_nodes", &of_layer).set(store.nodes as f64);
        gauge!("weir_store_call_p99_seconds", &of_layer).set(store.latency.quantile(0.99));
        for (name, count) in [
            ("weir_store_calls_total", store.calls),
            ("weir_store_call_microseconds_total", store.latency.sum().as_micros() as u64),
            ("weir_store_failures_total", store.failures),
            ("weir_store_outages_total", store.outages),
            ("weir_store_fallbacks_total", store.fallbacks),
            ("weir_store_foreign_state_total", store.foreign_state),
        ] {
            counter!(name, &of_layer).absolute(count);
        }
    }
}
