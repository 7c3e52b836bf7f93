//! The way through a layer with one limit in memory, of which each request costs 1.

use std::sync::Arc;

use http::HeaderMap;

use super::algorithm::counter::QuotaStatus;
use super::charge::Charge;
use super::directory::Listing;
use super::memory::store::MemoryStore;
use super::policy::{LoneLimit, RatePolicy};
use super::state::LimitState;
use crate::clock::Clock;
use crate::gate::body::BodyGuard;
use crate::gate::gate::{Glance, Look, Ticket};
use crate::gate::transport::Outline;
use crate::http::quota_headers::{HeaderItem, HeaderLabel, QuotaHeaders};
use crate::http::response_head::ResponseHead;
use crate::key::client_ip::peer;
use crate::key::key::Key;
use crate::key::value::KeyWriter;
use crate::outcome::Outcome;

/// All that it needs is at hand, as each pointer that is followed shows in the cost.
pub(super) struct ShortWay<R> {
    account: Arc<LimitState>,
    ledger: Arc<MemoryStore>,
    clock: Clock,
    key: Option<Key<R>>,
    headers: Option<(&'static HeaderLabel, QuotaHeaders)>,
    listing: Listing,
}

/// What a request holds that took the short way. It has nothing to drop.
#[derive(Clone, Copy, Debug)]
pub struct RatePass {
    listing: u64,
    headers: Option<(&'static HeaderLabel, QuotaHeaders)>,
    glance: Glance,
    standing: QuotaStatus,
}

impl<R: 'static> ShortWay<R> {
    pub(super) fn new(policy: &RatePolicy<R>, style: QuotaHeaders) -> Option<Self> {
        let LoneLimit { account, key, label } = policy.lone_limit()?;
        let headers = match label.filter(|_| style != QuotaHeaders::None) {
            Some(label) => Some((label.to_static()?, style)),
            None => None,
        };
        Some(Self {
            account: account.clone(),
            ledger: account.ledger.clone(),
            clock: policy.stack.clock.clone(),
            key: key.cloned(),
            headers,
            listing: Listing::new(&policy.stack),
        })
    }

    /// False once the quota has been changed.
    #[inline(always)]
    pub(super) fn is_open(&self) -> bool {
        self.account.quota.is_home()
    }

    #[inline(always)]
    pub(super) fn look(&self, outline: Option<Outline<'_>>) -> Look {
        let Some(key) = &self.key else { return Look::Key(0) };
        let Some((prefix, outline)) = key.peer_prefix.zip(outline) else { return Look::Closer };
        let Some(peer) = peer(outline.extensions) else { return Look::InFull };
        let mut writer = KeyWriter::new();
        writer.address(peer, prefix);
        Look::Key(writer.finish())
    }

    #[inline(always)]
    pub(super) fn key(&self, head: &R) -> Option<u64> {
        self.key.as_ref().map_or(Some(0), |key| key.of(head, KeyWriter::new()).ok())
    }

    #[inline(always)]
    pub(super) fn charge(&self, key: u64) -> Result<RatePass, Option<Glance>> {
        let glance = Glance { key, now: self.clock.now() };
        let standing = self.ledger.try_charge(key, 1, glance.now).ok_or(Some(glance))?;
        Ok(RatePass { listing: self.listing.number, headers: self.headers, glance, standing })
    }
}

#[cold]
fn refund(listing: u64, key: u64, fresh_at: u64) {
    if let Some(stack) = Listing::find(listing) {
        let standing = QuotaStatus { fresh_at, ..QuotaStatus::default() };
        stack.refund(&Charge { paid: true, standing, ..Charge::new(key, 1, None) }, 1);
    }
}

impl Ticket for RatePass {
    #[inline(always)]
    fn annotate(&self, headers: &mut HeaderMap) {
        if let Some((label, style)) = self.headers {
            let item = HeaderItem { label, terms: None, standing: self.standing };
            style.write(headers, std::iter::once(item), self.glance.now, None);
        }
    }

    #[inline(always)]
    fn finish(self, outcome: Outcome) {
        if outcome.is_refused() {
            refund(self.listing, self.glance.key, self.standing.fresh_at);
        }
    }

    #[inline(always)]
    fn hold(self, reply: &ResponseHead<'_>) -> BodyGuard {
        if let Some(refused) = reply.refusal() {
            self.finish(refused);
        }
        BodyGuard::default()
    }
}
