//! Takes a handler's reports of what a request really cost.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::charge::Charge;
use super::set::LimitSet;
use crate::limit_info::LimitInfo;
use crate::util::sync::Mutex;

/// Takes reports of what a request really cost. It is in the request's extensions if a limit is
/// [`metered`](crate::Limit::metered), and a clone can move into a streamed body.
///
/// Cost beyond the estimate is charged as it is reported. If the response ends and less was
/// reported, the rest is refunded. With no report, or if the client hangs up, the estimate stands.
///
/// ```
/// # use axum::Extension;
/// # use tower_weir::*;
/// async fn complete(Extension(meter): Extension<Meter>) -> &'static str {
///     meter.report("tokens", 3);
///     "three more words"
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Meter(Arc<Readings>);

#[derive(Debug)]
struct Readings {
    set: Arc<dyn LimitSet>,
    limits: MeteredLimits,
    charges: Mutex<Vec<MeteredCharge>>,
    /// The meter of a layer further out.
    outer: Option<Meter>,
}

/// The position and name of each of a layer's metered limits.
pub(super) type MeteredLimits = Arc<[(u32, Arc<LimitInfo>)]>;

#[derive(Debug)]
struct MeteredCharge {
    /// Its cost is what has been charged so far.
    charge: Charge,
    reported: Option<u64>,
}

impl Meter {
    pub(super) fn new<'a>(
        set: &Arc<dyn LimitSet>,
        limits: &MeteredLimits,
        charges: impl Iterator<Item = &'a Charge>,
        outer: Option<Meter>,
    ) -> Self {
        let charges = charges.map(|charge| MeteredCharge { charge: *charge, reported: None });
        let charges = Mutex::new(charges.collect());
        Self(Arc::new(Readings { set: set.clone(), limits: limits.clone(), charges, outer }))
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

    /// Refunds the part of each estimate that was not reported.
    pub(super) fn settle(&self) {
        for MeteredCharge { charge, reported } in self.0.charges.lock().iter_mut() {
            let unused = reported.map_or(0, |reported| charge.cost.saturating_sub(reported));
            self.0.set.refund(charge, unused);
            charge.cost -= unused;
        }
    }
}

impl Readings {
    /// Returns whether this layer has a metered limit of that name.
    fn report(&self, name: &str, amount: u64) -> bool {
        let Some((position, _)) = self.limits.iter().find(|(_, limit)| &*limit.name == name) else {
            return false;
        };
        let mut charges = self.charges.lock();
        let metered = charges.iter_mut().find(|metered| metered.charge.limit == *position);
        if let Some(MeteredCharge { charge, reported }) = metered {
            let total = *reported.insert(reported.unwrap_or(0).saturating_add(amount));
            self.set.surcharge(charge, total.saturating_sub(charge.cost));
            charge.cost = charge.cost.max(total);
        }
        true
    }
}
