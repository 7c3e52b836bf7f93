//! What every layer does around its gate's decision.

use std::sync::Arc;

use super::gate::{Gate, Refusal, Ticket};
use crate::clock::SECOND;
use crate::http::answer::Answers;
use crate::http::head::as_http_mut;
use crate::key::key::{Key, Reader};
use crate::limit_info::LimitInfo;
use crate::monitor::alert::Alert;
use crate::monitor::monitor::{Event, Monitor};
use crate::monitor::snapshot::Snapshot;
use crate::monitor::timer::Classify;
use crate::priority::Priority;
use crate::rejection::{Origin, Reason, Rejection};

type Observer<R> = Arc<dyn Fn(&Rejection, &R) + Send + Sync>;

/// Marks a request that was over a limit and was passed on all the same, to a fallback or to a
/// handler that should do less for it.
#[derive(Clone, Debug)]
pub struct Degraded(pub Rejection);

/// Whether something is on.
#[derive(Clone, Debug, Default)]
pub(crate) enum When {
    #[default]
    Never,
    Always,
    Firing(Alert),
}

impl When {
    /// Whether it is on for this refusal. A bad request or set-up is never passed on.
    pub(crate) fn takes(&self, rejection: &Rejection) -> bool {
        let is_on = match self {
            Self::Never => false,
            Self::Always => true,
            Self::Firing(alert) => alert.is_firing(),
        };
        is_on && rejection.reason().is_limiting()
    }
}

/// The settings that every layer has.
pub(crate) struct Options<R> {
    pub(crate) exempt: Vec<Reader<R, bool>>,
    pub(crate) priority: Option<Reader<R, Priority>>,
    pub(crate) observer: Option<Observer<R>>,
    pub(crate) classifier: Option<Classify>,
    pub(crate) jitter: u64,
    pub(crate) answers: Answers,
    pub(crate) degrade: When,
    pub(crate) shed: Option<(Alert, Priority, Arc<LimitInfo>)>,
    pub(crate) tracked_key: Option<Key<R>>,
}

pub struct Common<R> {
    pub(crate) options: Options<R>,
    pub(crate) monitor: Arc<Monitor>,
}

impl<R> Default for Options<R> {
    fn default() -> Self {
        let (exempt, priority, observer, classifier, jitter, answers, degrade, shed, tracked_key) =
            Default::default();
        Self { exempt, priority, observer, classifier, jitter, answers, degrade, shed, tracked_key }
    }
}

#[cfg(feature = "rules")]
impl<R> Options<R> {
    pub(crate) fn for_inner_gates(&self) -> Self {
        Self {
            observer: self.observer.clone(),
            classifier: self.classifier.clone(),
            ..Self::default()
        }
    }
}

impl<R: 'static> Common<R> {
    /// Has snapshots take the gate's own part from `describe`.
    pub(crate) fn describe_with(&self, describe: impl Fn(&mut Snapshot) + Send + Sync + 'static) {
        let shed = self.options.shed.as_ref().map(|(.., tag)| tag.clone());
        self.monitor.describe_with(move |snapshot| {
            describe(snapshot);
            snapshot.limits.extend(shed.as_ref().map(|tag| tag.snapshot()));
        });
    }

    #[inline]
    pub(crate) fn is_exempt(&self, head: &R) -> bool {
        self.options.exempt.iter().any(|exempt| exempt(head))
    }

    #[inline]
    pub(crate) fn priority(&self, head: &R) -> Priority {
        self.options.priority.as_ref().map_or(Priority::Normal, |priority| priority(head))
    }

    /// Whether all requests are alike to these settings.
    pub(crate) fn is_blind(&self) -> bool {
        self.options.exempt.is_empty()
            && self.options.priority.is_none()
            && self.options.shed.is_none()
    }

    #[inline(always)]
    pub(crate) fn may_shed(&self) -> bool {
        self.options.shed.as_ref().is_some_and(|(alert, ..)| alert.is_firing())
    }

    /// Refuses an unimportant request while an alert fires.
    pub(crate) fn shed(&self, head: &R) -> Option<Refusal> {
        self.shed_by(|| (!self.is_exempt(head)).then(|| self.priority(head)))
    }

    /// `priority` gives `None` for a request that is exempt.
    pub(crate) fn shed_by(&self, priority: impl FnOnce() -> Option<Priority>) -> Option<Refusal> {
        let (_, up_to, tag) = self.options.shed.as_ref().filter(|_| self.may_shed())?;
        (priority()? <= *up_to).then(|| Rejection::new(tag, Reason::Shed, Some(SECOND)).into())
    }

    #[inline(always)]
    pub(crate) fn admitted(&self) {
        self.monitor.count(Event::Admitted);
    }

    #[inline]
    pub(crate) fn let_in(&self, ticket: &impl Ticket) {
        self.monitor.count(if ticket.is_degraded() { Event::Refused } else { Event::Admitted });
    }

    /// Puts the last touches to a refusal, counts it, and tells the observer.
    pub(crate) fn refused(&self, rejection: &mut Rejection, origin: Origin, head: &R) {
        let Options { jitter, tracked_key, .. } = &self.options;
        rejection.origin = origin;
        rejection.add_jitter(*jitter);
        if origin != Origin::Shadow {
            self.monitor.count(if rejection.reason() == Reason::Shed {
                Event::Shed
            } else {
                Event::Refused
            });
            if let Some(text) = tracked_key.as_ref().and_then(|key| key.text(head)) {
                self.monitor.count_key(text);
            }
        }
        self.report(rejection, head);
    }

    /// The part of a refusal that is its limit's. One request may have several.
    pub(crate) fn report(&self, rejection: &Rejection, head: &R) {
        rejection.tag.count(rejection.reason(), rejection.is_shadow());
        if let Some(observer) = &self.options.observer {
            observer(rejection, head);
        }
    }

    pub(crate) fn refused_in_shadow(&self, mut rejection: Rejection, head: &R) {
        self.refused(&mut rejection, Origin::Shadow, head);
    }
}

pub(crate) fn mark_degraded<L: Gate>(gate: &L, head: &mut L::Head, rejection: Rejection) {
    gate.let_pass(head);
    if let Some(head) = as_http_mut(head) {
        head.extensions.insert(Degraded(rejection));
    }
}

opaque_debug!(Common<R>);
