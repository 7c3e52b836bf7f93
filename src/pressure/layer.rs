//! System pressure as a gate.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use http::request::Parts;

use super::cpu::{CpuPressure, CpuSource};
use super::delay::{DEFAULT_MAX_DELAY, SchedulingDelay};
use crate::clock::{SECOND, nanos};
use crate::error::{ConfigError, or_panic, require};
use crate::gate::builder::{Buildable, Builder};
use crate::gate::common::Common;
use crate::gate::gate::{Entry, Gate, Glance, Refusal};
use crate::gate::layer::gate_layer;
use crate::limit_info::LimitInfo;
use crate::monitor::timer::{Classifier, RequestTimer};
use crate::rate::charge::Site;
use crate::rejection::{Reason, Rejection};

/// Sheds load, lowest priority first, when the process itself is overloaded.
///
/// That is when tasks keep waiting over 10 ms for the runtime, or when over 90% of the CPU (of a
/// cgroup's quota, if that is less) is in use and latency has doubled. A busy CPU alone sheds
/// nothing.
pub struct PressureLayer<R = Parts>(Arc<PressureGate<R>>);

struct PressureGate<R> {
    delay: Arc<SchedulingDelay>,
    cpu: Arc<CpuPressure>,
    tags: [Arc<LimitInfo>; 2],
    common: Common<R>,
}

/// What a [`Builder`] of a [`PressureLayer`] collects.
pub struct PressureSettings {
    max_delay: u64,
    max_cpu: f64,
    cpu_source: Option<CpuSource>,
}

gate_layer!(PressureLayer);

impl Default for PressureLayer {
    fn default() -> Self {
        Self::new()
    }
}

impl PressureLayer {
    /// With the default thresholds.
    pub fn new() -> Self {
        or_panic(Self::builder().build())
    }

    /// For priorities and other thresholds.
    pub fn builder() -> Builder<Self> {
        Self::builder_for()
    }

    /// For a service whose requests are `R` and not HTTP.
    pub fn builder_for<R: 'static>() -> Builder<PressureLayer<R>> {
        Builder::new(PressureSettings {
            max_delay: DEFAULT_MAX_DELAY,
            max_cpu: 0.9,
            cpu_source: None,
        })
    }
}

impl<R: 'static> Builder<PressureLayer<R>> {
    /// How long tasks may wait for the runtime; 10 ms by default. Low priority is shed at half of
    /// it, high at twice and critical at four times.
    pub fn max_delay(mut self, delay: Duration) -> Self {
        self.settings.max_delay = nanos(delay);
        self
    }

    /// The share of the CPU from which it counts as busy; 0.9 by default.
    pub fn max_cpu(mut self, share: f64) -> Self {
        self.settings.max_cpu = share;
        self
    }

    /// Takes the share of the CPU in use from `source`, four times a second. The built-in source
    /// needs Linux.
    pub fn cpu_source(mut self, source: impl Fn() -> Option<f64> + Send + Sync + 'static) -> Self {
        self.settings.cpu_source = Some(Arc::new(source));
        self
    }
}

impl<R: 'static> Buildable for PressureLayer<R> {
    type Request = R;
    type Settings = PressureSettings;

    fn build(
        common: Common<R>,
        site: Site,
        settings: PressureSettings,
    ) -> Result<Self, ConfigError> {
        let PressureSettings { max_delay, max_cpu, cpu_source } = settings;
        require(
            (1..=60 * SECOND).contains(&max_delay),
            "max_delay must be above zero and at most a minute",
        )?;
        require(
            max_cpu > 0.0 && max_cpu <= 1.0,
            "max_cpu must be above 0 and at most 1, such as 0.9",
        )?;
        require(site.store.is_none(), "pressure is each process's own; remove the store")?;
        let tags = ["scheduling-delay", "cpu"].map(|name| LimitInfo::new(name, false));
        let described = tags.clone();
        common.describe_with(move |snapshot| {
            snapshot.limits.extend(described.iter().map(|tag| tag.snapshot()))
        });
        let cpu = CpuPressure::new(
            Classifier::new(&site.clock, common.options.classifier.clone()),
            max_cpu,
            cpu_source,
        );
        Ok(Self(Arc::new(PressureGate {
            delay: SchedulingDelay::new(&site.clock, max_delay),
            cpu,
            tags,
            common,
        })))
    }
}

impl<R: Send + 'static> Gate for PressureLayer<R> {
    type Head = R;
    type Transport = R;
    type Ticket = Option<RequestTimer>;
    type Pass = Infallible;
    type Wait = Infallible;

    fn common(&self) -> &Common<R> {
        &self.0.common
    }

    fn enter(&self, head: &mut R, _: Option<Glance>) -> Entry<Self::Ticket, Infallible> {
        let PressureGate { delay, cpu, tags, common } = &*self.0;
        if common.is_exempt(head) {
            return Entry::Now(None);
        }
        let (priority, now) = (common.priority(head), common.monitor.clock.now());
        match [delay.sheds(priority, now), cpu.sheds(priority, now)].iter().position(|sheds| *sheds)
        {
            Some(signal) => Entry::Refused(
                Rejection::new(&tags[signal], Reason::Overloaded, Some(SECOND)).into(),
            ),
            None => Entry::Now(Some(RequestTimer::start(cpu.clone(), [0; 2], now))),
        }
    }

    async fn wait(&self, never: Infallible, _: &mut R) -> Result<Self::Ticket, Refusal> {
        match never {}
    }
}

opaque_debug!(PressureSettings);
