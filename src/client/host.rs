//! The pace at which one host takes requests, as learnt from its responses.

use super::hints::Allowance;
use crate::clock::{MILLISECOND, SECOND};
use crate::key::upstream::Upstream;
use crate::key::value::fingerprint;
use crate::rate::memory::queue::TIMER_SLACK;

/// Until a host has answered once, further requests wait for that answer, but only this long.
const FIRST_ANSWER: u64 = 250 * MILLISECOND;
/// Requests do not arrive as evenly as they leave. This much of the quota is left for that.
const JITTER: u64 = 30 * MILLISECOND;
/// No host is believed for longer than this. Afterwards it is asked again.
const MAX_HOLD: u64 = 3_600 * SECOND;

#[derive(Debug, Default)]
pub(super) struct Pace {
    pub(super) used_at: u64,
    pub(super) held_until: u64,
    /// When the first request left, until its answer comes.
    first_sent_at: Option<u64>,
    has_answered: bool,
    /// `None` if the host has named no rate.
    interval: Option<u64>,
    next_at: u64,
    /// How many may go ahead of the pace, out of what the host says is left.
    spare: u64,
    in_flight: u64,
}

impl Pace {
    /// Lets one request go, or says when to ask again.
    pub(super) fn take(&mut self, now: u64) -> Result<(), u64> {
        self.used_at = now;
        let first_answer_by = self.first_sent_at.map_or(0, |sent_at| sent_at + FIRST_ANSWER);
        let not_before = self.held_until.max(first_answer_by);
        if now < not_before {
            return Err(not_before);
        }
        match self.interval {
            Some(interval) if self.spare > 0 => {
                (self.spare, self.next_at) = (self.spare - 1, self.next_at.max(now + interval))
            }
            Some(_) if now < self.next_at => return Err(self.next_at),
            Some(interval) => {
                self.next_at = self.next_at.max(now.saturating_sub(TIMER_SLACK)) + interval
            }
            None if !self.has_answered => _ = self.first_sent_at.get_or_insert(now),
            None => {}
        }
        self.in_flight += 1;
        Ok(())
    }

    /// When a request behind `waiting` others would go.
    pub(super) fn turn(&self, waiting: usize) -> u64 {
        let paced =
            (waiting as u64).saturating_sub(self.spare).saturating_mul(self.interval.unwrap_or(0));
        self.held_until.max(if self.spare > 0 { 0 } else { self.next_at }).saturating_add(paced)
    }

    /// A request has ended without a response.
    pub(super) fn lose(&mut self) {
        self.in_flight -= 1;
        (self.first_sent_at, self.has_answered) = (None, true);
    }

    pub(super) fn learn(&mut self, allowance: Option<Allowance>, hold: Option<u64>, now: u64) {
        self.lose();
        let Allowance { remaining, renews_after, interval } = allowance.unwrap_or(Allowance {
            remaining: u64::MAX,
            renews_after: None,
            interval: self.interval,
        });
        let interval = interval.map(|interval| interval.min(MAX_HOLD));
        if let Some(interval) = interval {
            self.next_at = if self.interval.is_some() {
                self.next_at.min(now + interval)
            } else {
                now + interval
            };
            // A response that names no quota, as from a cache, says nothing of what is left.
            if allowance.is_some() {
                self.spare = remaining.saturating_sub(
                    self.in_flight + (JITTER / interval.max(1)).min(remaining / 2 + 1),
                );
            }
        }
        self.interval = interval;
        // Seconds are rounded up, so a bucket that refills sooner than that is paced and not awaited.
        let is_long = |wait: &u64| interval.is_none_or(|interval| *wait > interval + SECOND);
        if let Some(wait) = hold.or(renews_after.filter(|_| remaining == 0).filter(is_long)) {
            (self.held_until, self.spare) = (self.held_until.max(now + wait.min(MAX_HOLD)), 0);
        }
    }
}

/// Budgets and paces are kept for this many hosts.
pub(super) const MAX_HOSTS: usize = 100_000;

pub(super) fn host_of(uri: &http::Uri) -> u64 {
    fingerprint(&Upstream(uri))
}
