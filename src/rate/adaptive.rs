//! A rate limit whose quota follows the service's health.

use std::sync::Arc;

use super::controller::QuotaControl;
use super::state::LimitState;
use crate::monitor::timer::{Classifier, Completion, Listener};
use crate::quota::Quota;
use crate::util::sync::Mutex;

#[derive(Debug)]
pub(crate) struct AdaptiveQuota {
    account: Arc<LimitState>,
    ceiling: Quota,
    judge: Classifier,
    control: Mutex<QuotaControl>,
}

impl AdaptiveQuota {
    pub(crate) fn new(
        account: &Arc<LimitState>,
        floor: u64,
        ceiling: Quota,
        judge: Classifier,
    ) -> Arc<Self> {
        let rate = account.terms().rate;
        let control = Mutex::new(QuotaControl::new(floor, rate.count, rate.period));
        Arc::new(Self { account: account.clone(), ceiling, judge, control })
    }
}

impl Listener for AdaptiveQuota {
    fn judge(&self) -> &Classifier {
        &self.judge
    }

    fn hear(&self, lap: Completion) {
        let count = self.control.lock().on_sample(lap.signal, lap.latency(), lap.now);
        if let Some(Ok(terms)) = count.map(|count| self.ceiling.scaled_to(count).terms()) {
            self.account.replace(&self.account.quota, terms, lap.now);
        }
    }
}
