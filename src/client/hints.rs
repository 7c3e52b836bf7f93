//! What a response says about when to come back. Whatever is malformed is ignored.

use http::header::{DATE, RETRY_AFTER};
use http::{HeaderMap, HeaderName};
use sfv::{List, ListEntry, Parser};

use crate::http::grpc;
use crate::http::quota_headers::{LEGACY_REMAINING, LEGACY_RESET, POLICY, RATELIMIT};
use crate::time::{Span, Timestamp};

/// Longer headers are not read.
const MAX_BYTES: usize = 4_096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Hint {
    After(Span),
    Never,
}

/// The limit that has least left.
#[derive(Clone, Copy, Debug)]
pub(super) struct Allowance {
    pub(super) remaining: u64,
    pub(super) renews_after: Option<Span>,
    /// The time between requests at its policy's rate.
    pub(super) interval: Option<Span>,
}

fn text<'a>(headers: &'a HeaderMap, name: &HeaderName) -> Option<&'a str> {
    headers.get(name).filter(|value| value.len() <= MAX_BYTES)?.to_str().ok().map(str::trim)
}

/// Reads digits only. A number that is too large counts as a very long time, and not as malformed.
fn number(text: &str) -> Option<u64> {
    (!text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit()))
        .then(|| text.parse().unwrap_or(u64::MAX))
}

fn date(text: &str) -> Option<Timestamp> {
    httpdate::parse_http_date(text).ok().map(Timestamp::from)
}

/// It counts from the server's `Date` if there is one, so that a client whose clock is ahead does
/// not come back early.
fn until(time: Timestamp, headers: &HeaderMap, now: Timestamp) -> Span {
    time - text(headers, &DATE).and_then(date).unwrap_or(now)
}

pub(super) fn hint(headers: &HeaderMap, now: Timestamp) -> Option<Hint> {
    let pushback = text(headers, &grpc::PUSHBACK);
    if pushback.and_then(|text| text.strip_prefix('-')).and_then(number).is_some() {
        return Some(Hint::Never);
    }
    let pushback = pushback.and_then(number).map(Span::millis);
    let retry_after = || {
        let given = text(headers, &RETRY_AFTER)?;
        number(given).map(Span::secs).or_else(|| Some(until(date(given)?, headers, now)))
    };
    let spent =
        || allowance(headers, now).filter(|allowance| allowance.remaining == 0)?.renews_after;
    let retry_info = text(headers, &grpc::DETAILS).and_then(grpc::retry_info);
    pushback.max(retry_info).or_else(retry_after).or_else(spent).map(Hint::After)
}

/// The names and two parameters of a list's items, each parameter under any of its spellings.
fn items(
    headers: &HeaderMap,
    name: &HeaderName,
    parameters: [&[&str]; 2],
) -> Vec<(String, [Option<u64>; 2])> {
    let lines = headers.get_all(name).into_iter().take(16).filter(|line| line.len() <= MAX_BYTES);
    let entries =
        lines.filter_map(|line| Parser::new(line.as_bytes()).parse::<List>().ok()).flatten();
    let read = |entry| {
        let ListEntry::Item(item) = entry else { return None };
        let name = item
            .bare_item
            .as_string()
            .map(|name| name.as_str())
            .or(item.bare_item.as_token().map(|name| name.as_str()))?;
        let unit = item.params.get("qu").and_then(|unit| unit.as_string());
        let value = |spellings: &[&str]| {
            spellings.iter().find_map(|key| item.params.get(*key)?.as_integer()?.try_into().ok())
        };
        unit.is_none_or(|unit| unit.as_str() == "requests")
            .then(|| (name.to_ascii_lowercase(), parameters.map(value)))
    };
    entries.filter_map(read).collect()
}

pub(super) fn allowance(headers: &HeaderMap, now: Timestamp) -> Option<Allowance> {
    let states = items(headers, &RATELIMIT, [&["r", "a"], &["t", "w"]]).into_iter();
    let tightest = states
        .filter_map(|(name, [remaining, seconds])| {
            Some((remaining?, std::cmp::Reverse(seconds), name))
        })
        .min();
    let policies = items(headers, &POLICY, [&["q"], &["w"]]);
    let interval = |name: Option<&String>| {
        let named = policies.iter().filter(|(given, _)| name.is_none_or(|name| name == given));
        named
            .filter_map(|(_, [count, seconds])| {
                Some(Span::secs((*seconds)?) / count.filter(|count| *count > 0)?)
            })
            .max()
    };
    if let Some((remaining, seconds, name)) = tightest {
        let renews_after = seconds.0.map(Span::secs);
        return Some(Allowance { remaining, renews_after, interval: interval(Some(&name)) });
    }
    let Some(remaining) = text(headers, &LEGACY_REMAINING).and_then(number) else {
        return Some(Allowance {
            remaining: 0,
            renews_after: None,
            interval: Some(interval(None)?),
        });
    };
    // Some servers send seconds from now, and others seconds or milliseconds since 1970.
    let reset = text(headers, &LEGACY_RESET)
        .and_then(|text| text.parse::<f64>().ok())
        .filter(|number| number.is_finite() && *number >= 0.0)
        .map(|number| if number > 1e12 { number / 1e3 } else { number });
    let renews_after = reset.map(|seconds| match Span::secs(seconds.ceil() as u64) {
        span if seconds > 1e9 => until(Timestamp::EPOCH + span, headers, now),
        span => span,
    });
    Some(Allowance { remaining, renews_after, interval: interval(None) })
}
