//! A rate limit whose quota follows the service's health.

use std::sync::Arc;

use super::Account;
use crate::adaptive::quota::QuotaControl;
use crate::observe::{Judge, Lap, Listener};
use crate::quota::Quota;
use crate::sync::Mutex;

#[derive(Debug)]
pub(crate) struct AdaptiveQuota {
    account: Arc<Account>,
    ceiling: Quota,
    judge: Judge,
    control: Mutex<QuotaControl>,
}

impl AdaptiveQuota {
    pub(crate) fn new(
        account: &Arc<Account>,
        floor: u64,
        ceiling: Quota,
        judge: Judge,
    ) -> Arc<Self> {
        let rate = account.terms().rate;
        let control = Mutex::new(QuotaControl::new(floor, rate.count, rate.period));
        Arc::new(Self { account: account.clone(), ceiling, judge, control })
    }
}

impl Listener for AdaptiveQuota {
    fn judge(&self) -> &Judge {
        &self.judge
    }

    fn hear(&self, lap: Lap) {
        let count = self.control.lock().on_sample(lap.signal, lap.latency(), lap.now);
        if let Some(Ok(terms)) = count.map(|count| self.ceiling.scaled_to(count).terms()) {
            self.account.replace(&self.account.quota, terms, lap.now);
        }
    }
}
