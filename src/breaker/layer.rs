//! The circuit breaker as a gate.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use http::request::Parts;

use super::breakers::Breakers;
use super::circuit::Thresholds;
use crate::clock::nanos;
use crate::error::{ConfigError, check_name, or_panic, require};
use crate::gate::builder::{Buildable, Builder};
use crate::gate::common::Common;
use crate::gate::gate::{Entry, Gate, Glance, Refusal};
use crate::gate::layer::gate_layer;
use crate::http::answer::Answers;
use crate::key::key::Key;
use crate::key::value::KeyWriter;
use crate::limit_info::LimitInfo;
use crate::monitor::timer::{Classifier, RequestTimer};
use crate::rate::charge::Site;

/// Stops calling a service that keeps failing, and answers 503 until it has recovered.
///
/// It opens when half of at least 20 calls in 10 seconds have [failed](crate::Outcome::signal) or
/// timed out. After 5 seconds it lets 3 probes through, and closes if all of them succeed.
///
/// Put time-outs inside it. One outside looks like a client that hangs up, so it counts only
/// after a second in which nothing was served.
///
/// ```
/// # use tower_weir::*;
/// let for_each_upstream = CircuitBreakerLayer::keyed(Key::upstream()).outbound();
/// ```
pub struct CircuitBreakerLayer<R = Parts>(Arc<BreakerGate<R>>);

struct BreakerGate<R> {
    breakers: Arc<Breakers>,
    key: Option<Key<R>>,
    common: Common<R>,
}

/// What a [`Builder`] of circuit breakers collects.
pub struct BreakerSettings<R> {
    name: String,
    key: Option<Key<R>>,
    thresholds: Thresholds,
    counts_limiting: bool,
}

gate_layer!(CircuitBreakerLayer);

impl Default for CircuitBreakerLayer {
    fn default() -> Self {
        Self::new()
    }
}

impl CircuitBreakerLayer {
    /// One breaker for the whole service.
    pub fn new() -> Self {
        or_panic(Self::builder().build())
    }

    /// For other thresholds.
    pub fn builder() -> Builder<Self> {
        Self::builder_for()
    }

    /// For a service whose requests are `R` and not HTTP.
    pub fn builder_for<R: 'static>() -> Builder<CircuitBreakerLayer<R>> {
        Builder::new(BreakerSettings {
            name: "breaker".into(),
            key: None,
            thresholds: Thresholds::default(),
            counts_limiting: false,
        })
    }
}

impl<R: 'static> CircuitBreakerLayer<R> {
    /// A breaker for each value of `key`.
    ///
    /// # Panics
    /// If the key cannot work.
    #[track_caller]
    pub fn keyed(key: impl Into<Key<R>>) -> Self {
        or_panic(CircuitBreakerLayer::builder_for().by(key).build())
    }
}

impl<R: 'static> Builder<CircuitBreakerLayer<R>> {
    /// A breaker for each value of `key`.
    pub fn by(mut self, key: impl Into<Key<R>>) -> Self {
        self.settings.key = Some(key.into());
        self
    }

    /// The name that refusals give; `breaker` by default.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.settings.name = name.into();
        self
    }

    /// The share of calls that must fail for it to open; 0.5 by default.
    pub fn failure_rate(mut self, share: f64) -> Self {
        self.settings.thresholds.failure_rate = share;
        self
    }

    /// Also opens when this share of calls take `slow` or longer to their response's head.
    pub fn slow_calls(mut self, slow: Duration, share: f64) -> Self {
        self.settings.thresholds.slow = Some((nanos(slow), share));
        self
    }

    /// Over how long shares are taken, and how many calls that must hold; 10 s and 20 by default.
    pub fn window(mut self, window: Duration, min_calls: u32) -> Self {
        (self.settings.thresholds.window, self.settings.thresholds.min_calls) =
            (nanos(window), min_calls);
        self
    }

    /// How long it stays open before it probes; 5 s by default.
    pub fn open_for(mut self, duration: Duration) -> Self {
        self.settings.thresholds.open_for = nanos(duration);
        self
    }

    /// How many probes must succeed for it to close, and may be out at once; 3 by default.
    pub fn probes(mut self, probes: u32) -> Self {
        self.settings.thresholds.probes = probes;
        self
    }

    /// Counts refusals by this crate's layers further in as failures. A breaker without a key
    /// leaves out those of keyed limits, so that one caller cannot cut off the rest.
    pub fn open_on_limiting(mut self) -> Self {
        self.settings.counts_limiting = true;
        self
    }
}

impl<R> BreakerSettings<R> {
    fn check(&self) -> Result<(), ConfigError> {
        let Thresholds { failure_rate, slow, window, min_calls, open_for, probes } =
            self.thresholds;
        let is_share = |share: f64| share > 0.0 && share <= 1.0;
        check_name(&self.name)?;
        require(
            is_share(failure_rate) && slow.is_none_or(|(_, share)| is_share(share)),
            "a breaker's shares must be above 0 and at most 1, such as 0.5 for half",
        )?;
        require(
            window > 0 && open_for > 0 && min_calls > 0 && probes > 0,
            "a breaker's window, minimum of calls, open_for and probes must all be above zero",
        )
    }
}

impl<R: 'static> Buildable for CircuitBreakerLayer<R> {
    type Request = R;
    type Settings = BreakerSettings<R>;

    fn build(
        common: Common<R>,
        site: Site,
        settings: BreakerSettings<R>,
    ) -> Result<Self, ConfigError> {
        let checked = settings.key.as_ref().map_or(Ok(()), Key::check).and(settings.check());
        let local =
            require(site.store.is_none(), "a breaker is kept in each process; remove the store");
        let Answers { status, grpc_code, .. } = common.options.answers;
        let unchanged = require(
            status.is_none() && grpc_code.is_none(),
            "an open breaker answers 503, or gRPC 14; for another answer, use respond_with",
        );
        checked.and(local).and(unchanged).map_err(|error| error.in_limit(&settings.name))?;
        let BreakerSettings { name, key, thresholds, counts_limiting } = settings;
        let judge = Classifier::new(&site.clock, common.options.classifier.clone());
        let breakers = Breakers::new(
            LimitInfo::new(&name, key.is_some()),
            judge,
            thresholds,
            counts_limiting,
        )?;
        let described = breakers.clone();
        common.describe_with(move |snapshot| snapshot.limits.push(described.snapshot()));
        Ok(Self(Arc::new(BreakerGate { breakers, key, common })))
    }
}

impl<R: 'static> BreakerGate<R> {
    fn decide(&self, head: &R) -> Result<Option<RequestTimer>, Refusal> {
        let rejection = match self.key.as_ref().map_or(Ok(0), |key| key.of(head, KeyWriter::new()))
        {
            Ok(key) => return Ok(Some(self.breakers.enter(key)?)),
            Err(miss) => miss.rejection(&self.breakers.tag),
        };
        rejection.map_or(Ok(None), |rejection| Err(rejection.into()))
    }
}

impl<R: Send + 'static> Gate for CircuitBreakerLayer<R> {
    type Head = R;
    type Transport = R;
    type Ticket = Option<RequestTimer>;
    type Pass = Infallible;
    type Wait = ();

    fn common(&self) -> &Common<R> {
        &self.0.common
    }

    fn enter(&self, head: &mut R, _: Option<Glance>) -> Entry<Self::Ticket, ()> {
        if self.0.common.is_exempt(head) {
            Entry::Now(None)
        } else if self.0.key.as_ref().is_some_and(|key| !key.lookups.is_empty()) {
            Entry::Later(())
        } else {
            self.0.decide(head).map_or_else(Entry::Refused, Entry::Now)
        }
    }

    async fn wait(&self, (): (), head: &mut R) -> Result<Self::Ticket, Refusal> {
        if let Some(key) = &self.0.key {
            key.look_up(head).await;
        }
        self.0.decide(head)
    }
}

opaque_debug!(BreakerSettings<R>);
