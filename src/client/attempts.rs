//! One request's attempts, from the first to the last.

use std::future::poll_fn;
use std::sync::Arc;
use std::time::Duration;

use tower_service::Service;

use super::backoff::Backoff;
use super::budget::RetryBudget;
use super::exchange;
use super::exchange::{AttemptResult, Exchange, Fate};
use super::hints::Hint;
use crate::clock::{Clock, SECOND, nanos};
use crate::error::BoxError;
use crate::key::key::Reader;

/// An attempt's time-out, or the deadline for all of them, has passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TimedOut;

impl std::fmt::Display for TimedOut {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the request timed out")
    }
}

impl std::error::Error for TimedOut {}

pub(super) struct RetryPolicy<R> {
    pub(super) settings: RetrySettings,
    pub(super) idempotent: Option<Reader<R, bool>>,
}

#[derive(Clone)]
pub(super) struct RetrySettings {
    pub(super) max_attempts: u32,
    pub(super) backoff: Backoff,
    pub(super) max_wait: u64,
    pub(super) attempt_timeout: Option<u64>,
    pub(super) deadline: Option<u64>,
    pub(super) buffer_limit: usize,
    pub(super) budget: Arc<RetryBudget>,
    pub(super) clock: Clock,
}

impl<R: 'static> RetryPolicy<R> {
    /// How long to wait before trying again, if that is allowed and leaves some of `time_left`.
    fn pause(&self, head: &R, ending: AttemptResult, failure: u32, time_left: u64) -> Option<u64> {
        let RetrySettings { max_attempts, backoff, max_wait, .. } = &self.settings;
        let is_safe =
            || exchange::is_idempotent(head) || self.idempotent.as_ref().is_some_and(|is| is(head));
        if failure + 1 >= *max_attempts
            || ending.fate == Fate::Final
            || (ending.fate == Fate::Unknown && !is_safe())
        {
            return None;
        }
        let least = match ending.hint {
            Some(Hint::Never) => return None,
            Some(Hint::After(wait)) => Some(wait).filter(|wait| wait <= max_wait)?,
            None => nanos(backoff.delay(failure)),
        };
        // Clients that were turned away together must not come back together.
        let is_crowd = ending.hint.is_some() || ending.fate == Fate::Refused;
        let spread = if is_crowd { (least / 10).max(SECOND) } else { 0 };
        let spare = time_left.checked_sub(least).filter(|spare| *spare > 0)?;
        Some(least + nanos(backoff.up_to(Duration::from_nanos(spread.min(spare / 2)))))
    }

    /// `service` must be ready.
    pub(super) async fn run<S, Req>(
        self: Arc<Self>,
        mut service: S,
        request: Req,
    ) -> Result<S::Response, BoxError>
    where
        S: Service<Req, Error: Into<BoxError>>,
        R: Exchange<Req, S::Response>,
    {
        let RetrySettings { attempt_timeout, budget, clock, .. } = &self.settings;
        let (head, original) = R::keep(request, self.settings.buffer_limit);
        let (host, own_deadline, mut now) =
            (exchange::host(&head), exchange::own_deadline(&head), clock.now());
        let deadline = own_deadline
            .into_iter()
            .chain(self.settings.deadline)
            .min()
            .map(|span| now.saturating_add(span));
        budget.count_request(host, now);

        let mut request = head.copy(&original).ok_or("the request's body cannot be sent")?;
        let mut failure = 0;
        loop {
            let attempt = async {
                if failure > 0 {
                    poll_fn(|cx| service.poll_ready(cx)).await.map_err(Into::into)?;
                }
                service.call(request).await.map_err(Into::into)
            };
            let result =
                match attempt_timeout.map(|span| now + span).into_iter().chain(deadline).min() {
                    None => attempt.await,
                    Some(time) => clock
                        .timeout_at(time, attempt)
                        .await
                        .unwrap_or_else(|| Err(TimedOut.into())),
                };
            let ending = match &result {
                Ok(response) => R::ending(response, || clock.now()),
                Err(error) => exchange::ending_of_error(&head, &**error),
            };
            if ending.fate == Fate::Final {
                return result;
            }

            now = clock.now();
            let time_left = deadline.map_or(u64::MAX, |deadline| deadline.saturating_sub(now));
            let is_free = ending.fate == Fate::Refused && ending.hint.is_some();
            let pause = self
                .pause(&head, ending, failure, time_left)
                .filter(|_| is_free || budget.take_retry(host, now));
            // The copy is made before the pause, as that stops the last attempt from reading on.
            let Some((pause, copy)) = pause.and_then(|pause| Some((pause, head.copy(&original)?)))
            else {
                return result;
            };
            drop(result);
            (request, failure) = (copy, failure + 1);
            clock.sleep_until(now.saturating_add(pause)).await;
            now = clock.now();
            if let Some(deadline) = deadline.filter(|_| own_deadline.is_some()) {
                R::set_time_left(&mut request, deadline.saturating_sub(now));
            }
        }
    }
}
