//! The rules as a gate, and their reloading.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use arc_swap::ArcSwap;
use http::request::Parts;
use tower_layer::Layer;

use super::compile::compiled::{Compiled, priority};
use super::file;
use super::paths::Matches;
use super::schema::Rules;
use super::sequence::{AnyWait, Tickets};
use crate::concurrency::gate::upgrade_permit;
use crate::error::{ConfigError, require};
use crate::gate::builder::{Buildable, Builder};
use crate::gate::common::{Common, mark_degraded};
use crate::gate::fallback::FallbackLayer;
use crate::gate::gate::{Entry, Gate, Glance, Refusal, Ticket};
use crate::gate::service::Gated;
use crate::http::response_head::outcome_of_refusal;
use crate::monitor::snapshot::Snapshot;
use crate::rate::charge::Site;
use crate::rejection::Origin;

/// A file must look the same twice, this far apart, before it is taken to be whole.
const WATCH_EVERY: Duration = Duration::from_millis(250);

/// Every limit of a set of [`Rules`], as one layer. Clones share their state and their reloads.
///
/// ```
/// # use tower_weir::rules::{Rules, RulesLayer};
/// # fn main() -> Result<(), tower_weir::ConfigError> {
/// let rules: Rules = r#"
///     [[rate]]
///     name = "login"
///     paths = ["/login"]
///     key = ["ip"]
///     quota = "5/min"
/// "#
/// .parse()?;
/// let layer = RulesLayer::new(&rules)?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct RulesLayer(Arc<RulesGate>);

struct RulesGate {
    state: Arc<State>,
    common: Common<Parts>,
}

struct State {
    current: ArcSwap<Compiled>,
    /// Held while reloading, so that each set of rules follows from the one before.
    reloading: Mutex<()>,
    /// Those that worked, and those that did not.
    reloads: [AtomicU64; 2],
}

impl RulesLayer {
    /// A layer with `rules` in force.
    pub fn new(rules: &Rules) -> Result<Self, ConfigError> {
        Self::builder(rules).build()
    }

    /// For what a file cannot hold: closures, an alert, metrics, a clock.
    pub fn builder(rules: &Rules) -> Builder<Self> {
        Builder::new(rules.clone())
    }

    /// What the layer has done so far, and where each rule stands.
    pub fn snapshot(&self) -> Snapshot {
        self.0.common.monitor.snapshot()
    }

    /// Sends requests that are over a limit to `service`, and not away.
    pub fn fallback<F>(self, service: F) -> FallbackLayer<Self, F> {
        FallbackLayer::new(self, service)
    }

    /// Puts `rules` in force at one stroke. Limits keep their state by name, and requests in flight
    /// or in a queue go on. On an error the old rules stay.
    pub fn reload(&self, rules: &Rules) -> Result<(), ConfigError> {
        self.count_reload(self.replace(rules))
    }

    fn replace(&self, rules: &Rules) -> Result<(), ConfigError> {
        let State { current, reloading, .. } = &*self.0.state;
        let _one_at_a_time = reloading.lock().unwrap_or_else(PoisonError::into_inner);
        let old = current.load_full();
        let new = Arc::new(
            Compiled::new(rules, Some(&old), &self.0.common.monitor.clock, &self.0.common.options)
                .map_err(|mistake| mistake.error)?,
        );
        current.store(new.clone());
        new.commit();
        Ok(())
    }

    fn count_reload(&self, result: Result<(), ConfigError>) -> Result<(), ConfigError> {
        self.0.state.reloads[usize::from(result.is_err())].fetch_add(1, Relaxed);
        match &result {
            Ok(()) => tracing::info!("the rules were reloaded"),
            Err(error) => tracing::error!(%error, "the old rules stay in force"),
        }
        result
    }

    /// Reloads whenever what is at `path` changes, also by a rename or a new symlink. It runs until
    /// it is dropped, so spawn it. A file that cannot be used is logged and counted.
    pub async fn watch(self, path: impl Into<PathBuf>) {
        let path: Arc<PathBuf> = path.into().into();
        let (mut seen, mut handled) = (None, None);
        loop {
            let (layer, path) = (self.clone(), path.clone());
            let look = tokio::task::spawn_blocking(move || {
                let text = file::read(&path);
                if seen.as_ref() == Some(&text) && handled.as_ref() != Some(&text) {
                    let rules = text
                        .clone()
                        .and_then(|text| file::parse(&path.display().to_string(), &text));
                    if !rules.as_ref().is_ok_and(|rules| layer.0.state.current.load().is_of(rules))
                    {
                        let _ = layer.count_reload(rules.and_then(|rules| layer.replace(&rules)));
                    }
                    handled = Some(text.clone());
                }
                (Some(text), handled)
            });
            let Ok(looked) = look.await else { return };
            (seen, handled) = looked;
            tokio::time::sleep(WATCH_EVERY).await;
        }
    }
}

impl Buildable for RulesLayer {
    type Request = Parts;
    type Settings = Rules;

    fn build(common: Common<Parts>, site: Site, rules: Rules) -> Result<Self, ConfigError> {
        require(site.store.is_none(), "rules name their own store; use a [redis] table")?;
        let current = ArcSwap::from_pointee(
            Compiled::new(&rules, None, &site.clock, &common.options)
                .map_err(|mistake| mistake.error)?,
        );
        let state =
            Arc::new(State { current, reloading: Mutex::default(), reloads: Default::default() });
        let described = state.clone();
        common.describe_with(move |snapshot| {
            snapshot.reloads =
                Some(described.reloads.each_ref().map(|count| count.load(Relaxed)).into());
            for part in described.current.load_full().gates.iter().map(|gate| gate.snapshot()) {
                snapshot.limits.extend(part.limits);
                snapshot.store = snapshot.store.take().or(part.store);
            }
        });
        Ok(Self(RulesGate { state, common }.into()))
    }
}

impl<S> Layer<S> for RulesLayer {
    type Service = Gated<S, Self>;

    fn layer(&self, inner: S) -> Self::Service {
        Gated::new(inner, self.clone())
    }
}

/// A request on its way through the gates of the rules that were in force when it came.
struct Passage {
    ahead: smallvec::IntoIter<[u32; 8]>,
    tickets: Tickets,
}

/// A passage that is held up at a gate.
pub struct RulesWait(Arc<Compiled>, Passage, AnyWait);

impl RulesLayer {
    /// Goes on until a gate makes it wait, or all are passed.
    fn advance(
        &self,
        rules: &Compiled,
        passage: &mut Passage,
        head: &mut Parts,
    ) -> Result<Option<AnyWait>, Refusal> {
        while let Some(gate) = passage.ahead.next() {
            match rules.gates[gate as usize].enter(head) {
                Entry::Now(ticket) => passage.tickets.all.push(ticket),
                Entry::Refused(refusal) => self.turn_away(rules, passage, refusal, head)?,
                Entry::Later(wait) => return Ok(Some(wait)),
            }
        }
        Ok(None)
    }

    /// Refuses as the rule says, and gives back what earlier gates took. `Ok` if it degrades.
    fn turn_away(
        &self,
        rules: &Compiled,
        passage: &mut Passage,
        mut refusal: Refusal,
        head: &mut Parts,
    ) -> Result<(), Refusal> {
        let (name, is_limiting) =
            (refusal.rejection.limit().to_lowercase(), refusal.rejection.reason().is_limiting());
        let rule = rules
            .refusing
            .get(&name)
            .or_else(|| rules.refusing.get(name.strip_suffix("-per-key")?));
        if is_limiting && rule.is_some_and(|rule| rule.degrades) {
            refusal.rejection.origin = Origin::Layer;
            self.0.common.report(&refusal.rejection, head);
            passage.tickets.is_degraded = true;
            mark_degraded(self, head, refusal.rejection);
            return Ok(());
        }
        std::mem::take(&mut passage.tickets).finish(outcome_of_refusal(&refusal.rejection));
        refusal.rejection.add_jitter(rules.jitter);
        refusal.answers =
            rule.map(|rule| rule.answers.clone()).filter(|answers| !answers.is_default());
        Err(refusal)
    }
}

impl Gate for RulesLayer {
    type Head = Parts;
    type Transport = Parts;
    type Ticket = Tickets;
    type Pass = Infallible;
    type Wait = RulesWait;

    fn common(&self) -> &Common<Parts> {
        &self.0.common
    }

    /// That waits for `enter`, where the rules' exemptions and priorities are known.
    fn shed(&self, _: &Parts) -> Option<Refusal> {
        None
    }

    fn let_pass(&self, head: &mut Parts) {
        self.0.state.current.load().let_pass(head);
    }

    fn enter(&self, head: &mut Parts, _: Option<Glance>) -> Entry<Tickets, RulesWait> {
        let (rules, common) = (self.0.state.current.load(), &self.0.common);
        if let Some(priority) = &common.options.priority {
            head.extensions.insert(priority(head));
        }
        let gates = if common.is_exempt(head) { None } else { rules.route(head) };
        if gates.is_none() {
            rules.let_pass(head);
        }
        upgrade_permit(head);
        if let Some(refusal) = common.shed_by(|| gates.is_some().then(|| priority(head))) {
            return Entry::Refused(refusal);
        }
        let mut passage = Passage {
            ahead: gates.unwrap_or_else(Matches::new).into_iter(),
            tickets: Tickets::default(),
        };
        match self.advance(&rules, &mut passage, head) {
            Ok(None) => Entry::Now(passage.tickets),
            Ok(Some(wait)) => {
                Entry::Later(RulesWait(arc_swap::Guard::into_inner(rules), passage, wait))
            }
            Err(refusal) => Entry::Refused(refusal),
        }
    }

    async fn wait(
        &self,
        RulesWait(rules, mut passage, wait): RulesWait,
        head: &mut Parts,
    ) -> Result<Tickets, Refusal> {
        let mut next = Some(wait);
        while let Some(wait) = next {
            match wait(head).await {
                Ok(ticket) => passage.tickets.all.push(ticket),
                Err(refusal) => self.turn_away(&rules, &mut passage, refusal, head)?,
            }
            next = self.advance(&rules, &mut passage, head)?;
        }
        Ok(passage.tickets)
    }
}

opaque_debug!(RulesLayer, RulesWait);
