//! The headers that tell a client its quota.

use std::sync::{Mutex, PoisonError};

use http::{HeaderMap, HeaderName, HeaderValue};

use super::answer::whole_seconds;
use crate::clock::SECOND;
use crate::quota::{MAX_COUNT, ResolvedQuota};
use crate::rate::algorithm::counter::QuotaStatus;
use crate::rejection::Rejection;

pub(crate) const RATELIMIT: HeaderName = HeaderName::from_static("ratelimit");
pub(crate) const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
pub(crate) const LEGACY_LIMIT: HeaderName = HeaderName::from_static("x-ratelimit-limit");
pub(crate) const LEGACY_REMAINING: HeaderName = HeaderName::from_static("x-ratelimit-remaining");
pub(crate) const LEGACY_RESET: HeaderName = HeaderName::from_static("x-ratelimit-reset");

/// Which quota headers a layer sends.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum QuotaHeaders {
    /// `RateLimit: "api";r=50;t=30` and `RateLimit-Policy: "api";q=100;w=60`, as in IETF
    /// drafts 8 to 11, which is what deployed clients read.
    #[default]
    Ietf,
    /// `RateLimit: "api";a=50;w=30` with the same policy header, as in draft 12.
    IetfDraft12,
    /// `X-RateLimit-Limit`, `-Remaining` and `-Reset` (Unix seconds) for the tightest limit.
    Legacy,
    /// None. Refusals still have `Retry-After`.
    None,
}

/// What stays the same in one limit's headers.
#[derive(Clone, Debug)]
pub(crate) struct HeaderLabel {
    /// The name as a structured-field string.
    quoted: Box<str>,
    home: ResolvedQuota,
    home_policy: HeaderValue,
}

/// Only so many labels are made static, as they are never freed.
const MAX_STATIC_LABELS: usize = 256;

/// One limit's part in a response.
pub(crate) struct HeaderItem<'a> {
    pub(crate) label: &'a HeaderLabel,
    /// `None` for those that the label was made with.
    pub(crate) terms: Option<&'a ResolvedQuota>,
    pub(crate) standing: QuotaStatus,
}

/// A quoted name of up to 64 bytes, and two numbers.
const LONGEST_TEXT: usize = 66 + 2 * 18;

/// One limit's part of a header value.
struct Text {
    bytes: [u8; LONGEST_TEXT],
    len: usize,
}

impl Text {
    const EMPTY: Self = Self { bytes: [0; LONGEST_TEXT], len: 0 };

    /// Starts over with a name. Texts are written in place, as a copy of fresh bytes stalls.
    #[inline(always)]
    fn start(&mut self, quoted: &str) {
        self.len = 0;
        self.push(quoted.as_bytes());
    }

    #[inline(always)]
    fn push(&mut self, bytes: &[u8]) {
        self.bytes[self.len..][..bytes.len()].copy_from_slice(bytes);
        self.len += bytes.len();
    }

    #[inline(always)]
    fn parameter(&mut self, name: &[u8; 3], value: u64) {
        self.push(name);
        self.push(itoa::Buffer::new().format(value.min(MAX_COUNT)).as_bytes());
    }

    fn policy(&mut self, quoted: &str, terms: &ResolvedQuota) -> &[u8] {
        let (count, seconds) = terms.in_whole_seconds();
        self.start(quoted);
        self.parameter(b";q=", count);
        self.parameter(b";w=", seconds);
        self.as_bytes()
    }

    #[inline(always)]
    fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len]
    }
}

#[inline(always)]
fn value(text: &[u8]) -> HeaderValue {
    HeaderValue::from_bytes(text).expect("names are checked, and the rest is ours")
}

impl HeaderLabel {
    pub(crate) fn new(name: &str, home: &ResolvedQuota) -> Self {
        let (quoted, mut text) = (format!("\"{name}\"").into_boxed_str(), Text::EMPTY);
        Self { home_policy: value(text.policy(&quoted, home)), quoted, home: *home }
    }

    /// An equal label that is used without a reference count for threads to contend on.
    pub(crate) fn to_static(&self) -> Option<&'static Self> {
        static KNOWN: Mutex<Vec<&HeaderLabel>> = Mutex::new(Vec::new());
        let mut known = KNOWN.lock().unwrap_or_else(PoisonError::into_inner);
        let same =
            known.iter().find(|label| label.quoted == self.quoted && label.home == self.home);
        if same.is_some() || known.len() == MAX_STATIC_LABELS {
            return same.copied();
        }
        let home_policy =
            HeaderValue::from_static(self.home_policy.to_str().ok()?.to_owned().leak());
        known.push(Box::leak(Box::new(Self { home_policy, ..self.clone() })));
        known.last().copied()
    }

    fn is(&self, name: &str) -> bool {
        &self.quoted[1..self.quoted.len() - 1] == name
    }
}

impl QuotaHeaders {
    /// Adds to what other layers have written.
    #[inline]
    pub(crate) fn write<'a>(
        self,
        headers: &mut HeaderMap,
        items: impl Iterator<Item = HeaderItem<'a>>,
        now: u64,
        refusal: Option<&Rejection>,
    ) {
        let names = match self {
            Self::Ietf => [b";r=", b";t="],
            Self::IetfDraft12 => [b";a=", b";w="],
            Self::Legacy => return write_legacy(headers, items, refusal),
            Self::None => return,
        };
        write_ietf(headers, names, items, now, refusal);
    }
}

impl HeaderItem<'_> {
    #[inline(always)]
    fn state<'t>(
        &self,
        text: &'t mut Text,
        [remaining, window]: [&[u8; 3]; 2],
        now: u64,
        refusal: Option<&Rejection>,
    ) -> &'t [u8] {
        text.start(&self.label.quoted);
        text.parameter(remaining, self.standing.remaining);
        let seconds = whole_seconds(self.standing.renews_at.saturating_sub(now));
        // The draft asks that no window end later than `Retry-After`.
        let seconds = match refusal.map(|refusal| (refusal, refusal.retry_after.map(whole_seconds)))
        {
            None => Some(seconds),
            Some((refusal, retry)) if self.label.is(refusal.limit()) => retry,
            Some((_, retry)) => retry.filter(|retry| seconds <= *retry).and(Some(seconds)),
        };
        if let Some(seconds) = seconds {
            text.parameter(window, seconds);
        }
        text.as_bytes()
    }
}

#[inline(always)]
fn write_ietf<'a>(
    headers: &mut HeaderMap,
    names: [&[u8; 3]; 2],
    mut items: impl Iterator<Item = HeaderItem<'a>>,
    now: u64,
    refusal: Option<&Rejection>,
) {
    let Some(first) = items.next() else { return };
    let mut text = Text::EMPTY;
    let (state, policy) = match items.next() {
        None if first.terms.is_none() => {
            (value(first.state(&mut text, names, now, refusal)), first.label.home_policy.clone())
        }
        second => {
            let (mut states, mut policies) = (Vec::with_capacity(256), Vec::with_capacity(256));
            let mut add = |item: HeaderItem<'_>| {
                states.extend_from_slice(b", ");
                states.extend_from_slice(item.state(&mut text, names, now, refusal));
                policies.extend_from_slice(b", ");
                policies.extend_from_slice(match item.terms {
                    Some(terms) => text.policy(&item.label.quoted, terms),
                    None => item.label.home_policy.as_bytes(),
                });
            };
            add(first);
            second.into_iter().chain(items).for_each(add);
            (value(&states[2..]), value(&policies[2..]))
        }
    };
    // These fail only on a map that is full, and then the response goes without.
    let _ = headers.try_append(RATELIMIT, state);
    let _ = headers.try_append(POLICY, policy);
}

fn write_legacy<'a>(
    headers: &mut HeaderMap,
    items: impl Iterator<Item = HeaderItem<'a>>,
    refusal: Option<&Rejection>,
) {
    let refused =
        |item: &HeaderItem<'_>| refusal.is_some_and(|refusal| item.label.is(refusal.limit()));
    let Some(item) = items.min_by_key(|item| (!refused(item), item.standing.remaining)) else {
        return;
    };
    let QuotaStatus { remaining, renews_at, .. } = item.standing;
    let inner = headers.get(LEGACY_REMAINING).and_then(|value| value.to_str().ok()?.parse().ok());
    if inner.is_none_or(|inner: u64| remaining < inner) {
        let reset = renews_at.div_ceil(SECOND);
        for (name, value) in [
            (LEGACY_LIMIT, item.terms.unwrap_or(&item.label.home).count()),
            (LEGACY_REMAINING, remaining),
            (LEGACY_RESET, reset),
        ] {
            let _ = headers.try_insert(name, value.into());
        }
    }
}
