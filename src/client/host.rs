//! The pace at which one host takes requests, as learnt from its responses.

use super::hints::Allowance;
use crate::clock::TIMER_SLACK;
use crate::key::upstream::Upstream;
use crate::key::value::Hashing;
use crate::time::{Span, Timestamp};
use crate::util::key_hash::KeyHash;

/// Retry budgets and paces are kept for this many hosts.
pub(super) const MAX_HOSTS: usize = 100_000;
/// Until a host has answered once, further requests wait for that answer, but only this long.
const FIRST_ANSWER: Span = Span::millis(250);
/// Requests do not arrive as evenly as they leave. This much time's worth of the quota is left
/// unspent for that.
const JITTER: Span = Span::millis(30);
/// A host that asks for a longer wait than this is asked again after this long.
const MAX_HOLD: Span = Span::secs(3_600);

pub(super) fn host_of(uri: &http::Uri) -> KeyHash {
    Hashing::Secret.hash(&Upstream(uri))
}

#[derive(Debug, Default)]
pub(super) struct Pace {
    pub(super) used_at: Timestamp,
    pub(super) held_until: Timestamp,
    /// When the first request left, until its answer comes.
    first_sent_at: Option<Timestamp>,
    has_answered: bool,
    /// `None` if the host has named no rate.
    interval: Option<Span>,
    next_at: Timestamp,
    /// How many may go ahead of the pace, out of what the host says is left.
    spare: u64,
    in_flight: u64,
}

impl Pace {
    /// Lets one request go, or says when to ask again.
    pub(super) fn take(&mut self, now: Timestamp) -> Result<(), Timestamp> {
        self.used_at = now;
        let first_answer_by =
            self.first_sent_at.map_or(Timestamp::EPOCH, |sent_at| sent_at + FIRST_ANSWER);
        let not_before = self.held_until.max(first_answer_by);
        if now < not_before {
            return Err(not_before);
        }
        match self.interval {
            Some(interval) if self.spare > 0 => {
                (self.spare, self.next_at) = (self.spare - 1, self.next_at.max(now + interval))
            }
            Some(_) if now < self.next_at => return Err(self.next_at),
            Some(interval) => self.next_at = self.next_at.max(now - TIMER_SLACK) + interval,
            None if !self.has_answered => _ = self.first_sent_at.get_or_insert(now),
            None => {}
        }
        self.in_flight += 1;
        Ok(())
    }

    /// When a request behind `waiting` others would go.
    pub(super) fn turn(&self, waiting: usize) -> Timestamp {
        let first =
            if self.spare > 0 { self.held_until } else { self.held_until.max(self.next_at) };
        first + self.interval.unwrap_or_default() * (waiting as u64).saturating_sub(self.spare)
    }

    /// A request has ended, with or without a response.
    pub(super) fn end_request(&mut self) {
        self.in_flight -= 1;
        (self.first_sent_at, self.has_answered) = (None, true);
    }

    pub(super) fn learn(
        &mut self,
        allowance: Option<Allowance>,
        hold: Option<Span>,
        now: Timestamp,
    ) {
        self.end_request();
        let unknown =
            Allowance { remaining: u64::MAX, renews_after: None, interval: self.interval };
        let Allowance { remaining, renews_after, interval } = allowance.unwrap_or(unknown);
        let interval = interval.map(|interval| interval.min(MAX_HOLD));
        if let Some(interval) = interval {
            self.next_at = if self.interval.is_some() {
                self.next_at.min(now + interval)
            } else {
                now + interval
            };
            // A response that names no quota, as one from a cache, says nothing of what is left.
            if allowance.is_some() {
                let margin = (JITTER / interval.max(Span::nanos(1))).min(remaining / 2 + 1);
                self.spare = remaining.saturating_sub(self.in_flight + margin);
            }
        }
        self.interval = interval;
        // The header's seconds are rounded up. So if the pace explains the wait, the pace is followed.
        let is_long = |wait: &Span| interval.is_none_or(|interval| *wait > interval + Span::SECOND);
        if let Some(wait) = hold.or(renews_after.filter(|_| remaining == 0).filter(is_long)) {
            (self.held_until, self.spare) = (self.held_until.max(now + wait.min(MAX_HOLD)), 0);
        }
    }
}
