//! Putting a charge right once the real cost is known.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::charge::Charge;
use super::decision::Decision;
use super::set::{Charges, LimitSet};
use super::state::LimitState;
use crate::util::sync::Mutex;

/// Quota that a [`Budget`](crate::Budget) has charged. Dropping it keeps the charge.
#[derive(Debug)]
pub struct Reservation {
    pub(crate) stack: Arc<LimitSet>,
    pub(crate) charges: Charges,
    pub(crate) decision: Decision,
}

impl Reservation {
    /// What was left after this was charged.
    pub fn decision(&self) -> Decision {
        self.decision
    }

    /// Gives the charge back, as far as it has not lapsed by itself.
    pub fn refund(self) {
        self.stack.refund_all(&self.charges);
    }

    /// Charges or refunds the difference to the real `cost`. Debt delays later requests.
    ///
    /// A limit that has a [cost](crate::Limit::cost) of its own keeps that.
    pub fn settle(self, cost: u64) {
        for charge in self.charges.iter().filter(|charge| !self.stack.account(charge).priced) {
            self.stack.surcharge(charge, cost.saturating_sub(charge.cost));
            self.stack.refund(charge, charge.cost.saturating_sub(cost));
        }
    }
}

/// Takes reports of what a request really cost. It is in the request's extensions if a limit is
/// [`metered`](crate::Limit::metered), and a clone can move into a streamed body.
///
/// Cost beyond the estimate is charged as it is reported. If the response ends and less was
/// reported, the rest is refunded. With no report, or if the client hangs up, the estimate stands.
#[derive(Clone, Debug)]
pub struct Meter(Arc<Readings>);

#[derive(Debug)]
struct Readings {
    stack: Arc<LimitSet>,
    /// The metered charges, each with what was reported for it.
    charges: Mutex<Vec<(Charge, Option<u64>)>>,
    /// The meter of a layer further out.
    outer: Option<Meter>,
}

impl Meter {
    pub(crate) fn new(stack: &Arc<LimitSet>, charges: &[Charge], outer: Option<Meter>) -> Self {
        let metered = charges.iter().filter(|charge| stack.account(charge).metered);
        let charges = Mutex::new(metered.map(|charge| (charge.clone(), None)).collect());
        Self(Arc::new(Readings { stack: stack.clone(), charges, outer }))
    }

    /// Adds `amount` to the cost under the limit named `limit`.
    ///
    /// It does nothing if that limit did not apply to the request. A name that no metered limit
    /// has is logged as an error, once.
    pub fn report(&self, limit: &str, amount: u64) {
        static WARNED: AtomicBool = AtomicBool::new(false);
        let meters = std::iter::successors(Some(self), |meter| meter.0.outer.as_ref());
        let known = meters.filter(|meter| meter.0.report(limit, amount)).count();
        if known == 0 && !WARNED.swap(true, Relaxed) {
            tracing::error!(
                limit,
                "cost was reported for a limit that is not metered; check the name, and add Limit::metered"
            );
        }
    }

    /// Refunds what the estimate was too high by.
    pub(crate) fn settle(&self) {
        for (charge, reported) in self.0.charges.lock().iter_mut() {
            let unused = reported.map_or(0, |reported| charge.cost.saturating_sub(reported));
            self.0.stack.refund(charge, unused);
            charge.cost -= unused;
        }
    }
}

impl Readings {
    fn report(&self, limit: &str, amount: u64) -> bool {
        let is_named = |account: &Arc<LimitState>| account.metered && &*account.tag.name == limit;
        let mut charges = self.charges.lock();
        if let Some((charge, reported)) =
            charges.iter_mut().find(|(charge, _)| is_named(self.stack.account(charge)))
        {
            let total = *reported.insert(reported.unwrap_or(0).saturating_add(amount));
            self.stack.surcharge(charge, total.saturating_sub(charge.cost));
            charge.cost = charge.cost.max(total);
        }
        self.stack.accounts.iter().any(is_named)
    }
}
