//! The headers that tell a client its quota.

use std::collections::BTreeSet;
use std::sync::Mutex;

use http::{HeaderMap, HeaderName, HeaderValue};

use super::answer::whole_seconds;
use crate::algorithm::Standing;
use crate::clock::SECOND;
use crate::quota::{MAX_COUNT, Terms};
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
#[derive(Debug)]
pub(crate) struct Label {
    /// The name as a structured-field string.
    quoted: Box<str>,
    home_policy: Option<HeaderValue>,
}

/// One limit's part in a response.
pub(crate) struct Item<'a> {
    pub(crate) label: &'a Label,
    pub(crate) terms: &'a Terms,
    /// Whether `terms` are those that the label was made with.
    pub(crate) at_home: bool,
    pub(crate) standing: Standing,
}

/// A header value in the making.
struct Text(Vec<u8>);

impl Text {
    #[inline(always)]
    fn new() -> Self {
        Self(Vec::with_capacity(48))
    }

    #[inline(always)]
    fn push(&mut self, text: &str) {
        self.0.extend_from_slice(text.as_bytes());
    }

    #[inline(always)]
    fn start_item(&mut self, label: &Label) {
        if !self.0.is_empty() {
            self.push(", ");
        }
        self.push(&label.quoted);
    }

    #[inline(always)]
    fn parameter(&mut self, name: &[u8; 3], value: u64) {
        self.0.extend_from_slice(name);
        self.push(itoa::Buffer::new().format(value.min(MAX_COUNT)));
    }

    fn policy(&mut self, label: &Label, terms: &Terms) {
        let (count, seconds) = terms.in_whole_seconds();
        self.start_item(label);
        self.parameter(b";q=", count);
        self.parameter(b";w=", seconds);
    }

    #[inline]
    fn value(&self) -> Option<HeaderValue> {
        HeaderValue::from_bytes(&self.0).ok()
    }
}

/// A static value is copied without a reference count for threads to contend on. Only so many are
/// made, as they are never freed.
fn intern(value: HeaderValue) -> HeaderValue {
    static KNOWN: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let (Ok(mut known), Ok(text)) = (KNOWN.lock(), value.to_str()) else { return value };
    if known.len() < 256 && !known.contains(text) {
        known.insert(text.to_owned().leak());
    }
    known.get(text).map_or_else(|| value.clone(), |text| HeaderValue::from_static(text))
}

impl Label {
    pub(crate) fn new(name: &str, home: &Terms) -> Self {
        let label = Self { quoted: format!("\"{name}\"").into(), home_policy: None };
        let mut policy = Text::new();
        policy.policy(&label, home);
        Self { home_policy: policy.value().map(intern), ..label }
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
        items: impl Iterator<Item = Item<'a>> + Clone,
        now: u64,
        refusal: Option<&Rejection>,
    ) {
        match self {
            Self::Ietf => write_ietf(headers, [b";r=", b";t="], items, now, refusal),
            Self::IetfDraft12 => write_ietf(headers, [b";a=", b";w="], items, now, refusal),
            Self::Legacy => write_legacy(headers, items, refusal),
            Self::None => {}
        }
    }
}

#[inline]
fn write_ietf<'a>(
    headers: &mut HeaderMap,
    [remaining, window]: [&[u8; 3]; 2],
    items: impl Iterator<Item = Item<'a>> + Clone,
    now: u64,
    refusal: Option<&Rejection>,
) {
    let (mut state, mut count, mut ready_made) = (Text::new(), 0, None);
    for item in items.clone() {
        state.start_item(item.label);
        state.parameter(remaining, item.standing.remaining);
        let seconds = whole_seconds(item.standing.renews_at.saturating_sub(now));
        // The draft asks that no window end later than `Retry-After`.
        let seconds = match refusal.map(|refusal| (refusal, refusal.retry_after.map(whole_seconds)))
        {
            None => Some(seconds),
            Some((refusal, retry)) if item.label.is(refusal.limit()) => retry,
            Some((_, retry)) => retry.filter(|retry| seconds <= *retry).and(Some(seconds)),
        };
        if let Some(seconds) = seconds {
            state.parameter(window, seconds);
        }
        count += 1;
        ready_made = item.label.home_policy.as_ref().filter(|_| item.at_home);
    }
    let policy = match (count, ready_made) {
        (0, _) => return,
        (1, Some(policy)) => Some(policy.clone()),
        _ => {
            let mut policy = Text::new();
            items.for_each(|item| policy.policy(item.label, item.terms));
            policy.value()
        }
    };
    if let Some((state, policy)) = state.value().zip(policy) {
        // These fail only on a map that is full, and then the response goes without.
        let _ = headers.try_append(RATELIMIT, state);
        let _ = headers.try_append(POLICY, policy);
    }
}

fn write_legacy<'a>(
    headers: &mut HeaderMap,
    items: impl Iterator<Item = Item<'a>>,
    refusal: Option<&Rejection>,
) {
    let refused = |item: &Item<'_>| refusal.is_some_and(|refusal| item.label.is(refusal.limit()));
    let Some(item) = items.min_by_key(|item| (!refused(item), item.standing.remaining)) else {
        return;
    };
    let Standing { remaining, renews_at, .. } = item.standing;
    let inner = headers.get(LEGACY_REMAINING).and_then(|value| value.to_str().ok()?.parse().ok());
    if inner.is_none_or(|inner: u64| remaining < inner) {
        let reset = renews_at.div_ceil(SECOND);
        for (name, value) in [
            (LEGACY_LIMIT, item.terms.count()),
            (LEGACY_REMAINING, remaining),
            (LEGACY_RESET, reset),
        ] {
            let _ = headers.try_insert(name, value.into());
        }
    }
}
