//! How a limit tells requests apart, for any type of request.

use std::future::Future;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use http::request::Parts;

use super::value::{KeyValue, KeyWriter, PartKind};
use crate::error::ConfigError;
use crate::limit_info::LimitInfo;
use crate::rejection::{Reason, Rejection};

type Read<R> = Arc<dyn Fn(&R, &mut KeyWriter) -> Result<(), KeyError> + Send + Sync>;

/// Async work that leaves a value on the request for a key to read.
pub(crate) type Lookup<R> =
    Arc<dyn for<'a> Fn(&'a mut R) -> Pin<Box<dyn Future<Output = ()> + Send + 'a>> + Send + Sync>;

/// Looks at a refused request for signs of a set-up mistake.
type Advisor<R> = Arc<dyn Fn(&R) + Send + Sync>;

/// Why a request gave no key.
#[derive(Clone)]
pub(crate) enum KeyError {
    /// A marker was written in its place, so such requests share a bucket.
    Absent,
    Skip,
    BadRequest(Arc<str>),
    Unset(Arc<Mistake>),
}

/// A set-up mistake, which is logged the first time that it refuses a request.
pub(crate) struct Mistake {
    remedy: Arc<str>,
    logged: AtomicBool,
}

impl KeyError {
    pub(crate) fn unset(remedy: &str) -> Self {
        Self::Unset(Arc::new(Mistake { remedy: remedy.into(), logged: AtomicBool::new(false) }))
    }

    /// The text goes to the client, so it keeps only what JSON and gRPC take unescaped.
    pub(crate) fn bad_request(cause: &str) -> Self {
        let is_plain = |c: char| matches!(c, ' '..='~') && !matches!(c, '"' | '\\' | '%');
        Self::BadRequest(cause.replace(|c| !is_plain(c), "?").into())
    }

    /// `None` if the limit is to be skipped.
    #[cold]
    pub(crate) fn rejection(self, limit: &Arc<LimitInfo>) -> Option<Rejection> {
        let (reason, detail) = match self {
            Self::Absent | Self::Skip => return None,
            Self::BadRequest(cause) => (Reason::BadRequest, cause),
            Self::Unset(mistake) => {
                if !mistake.logged.swap(true, Relaxed) {
                    tracing::error!(limit = &*limit.name, "{}", mistake.remedy);
                }
                (Reason::Misconfigured, mistake.remedy.clone())
            }
        };
        let mut rejection = Rejection::new(limit, reason, None);
        rejection.detail = Some(detail);
        Some(rejection)
    }
}

/// What a limit counts by: each value of the key gets a budget of its own.
///
/// ```
/// # use tower_weir::*;
/// let api_key_or_address = Key::header("x-api-key").or(Key::peer_ip());
/// let address_on_each_route = Key::peer_ip().and(Key::route());
/// ```
///
/// Requests that lack a header, cookie, parameter or route share one budget, unless the key has
/// [`or`](Self::or), [`or_skip`](Self::or_skip) or [`or_refuse`](Self::or_refuse). Only a hash of
/// the value is kept.
#[must_use]
pub struct Key<R = Parts> {
    read: Read<R>,
    pub(crate) lookups: Vec<Lookup<R>>,
    pub(super) advisors: Vec<Advisor<R>>,
    pub(crate) error: Option<ConfigError>,
    /// If the key is just the peer's address: its IPv6 prefix.
    pub(crate) peer_prefix: Option<u8>,
}

impl<R> Clone for Key<R> {
    fn clone(&self) -> Self {
        Self {
            read: self.read.clone(),
            lookups: self.lookups.clone(),
            advisors: self.advisors.clone(),
            error: self.error.clone(),
            peer_prefix: self.peer_prefix,
        }
    }
}

/// Writes `value`, or the marker for its absence.
#[inline]
pub(super) fn write_present(value: impl KeyValue, key: &mut KeyWriter) -> Result<(), KeyError> {
    value.write(key);
    if value.is_absent() { Err(KeyError::Absent) } else { Ok(()) }
}

impl<R: 'static> Key<R> {
    pub(super) fn reading(
        read: impl Fn(&R, &mut KeyWriter) -> Result<(), KeyError> + Send + Sync + 'static,
    ) -> Self {
        Self {
            read: Arc::new(read),
            lookups: Vec::new(),
            advisors: Vec::new(),
            error: None,
            peer_prefix: None,
        }
    }

    pub(super) fn invalid(message: String) -> Self {
        Self { error: Some(ConfigError::new(message)), ..Self::reading(|_, _| Ok(())) }
    }

    /// Whatever `key` returns; `None` for a request that has no key.
    pub fn from_fn<K: KeyValue>(key: impl Fn(&R) -> K + Send + Sync + 'static) -> Self {
        Self::reading(move |request, writer| write_present(key(request), writer))
    }

    /// Whatever `key` borrows from the request.
    pub fn from_ref<K: KeyValue + ?Sized>(key: impl Fn(&R) -> &K + Send + Sync + 'static) -> Self {
        Self::reading(move |request, writer| write_present(key(request), writer))
    }

    /// Both values together: the key is their tuple.
    pub fn and(self, other: impl Into<Self>) -> Self {
        self.join(other.into(), |first, second, request, writer| match first(request, writer) {
            Ok(()) => second(request, writer),
            Err(KeyError::Absent) => second(request, writer).and(Err(KeyError::Absent)),
            refused_or_skipped => refused_or_skipped,
        })
    }

    /// This key, or `fallback` if the request lacks it.
    ///
    /// Equal values from the two are one key. Put a value that clients can choose only beside
    /// values that they may use up.
    pub fn or(self, fallback: impl Into<Self>) -> Self {
        self.join(fallback.into(), |first, fallback, request, writer| {
            let before = writer.clone();
            match first(request, writer) {
                Err(KeyError::Absent | KeyError::Unset(_)) => {
                    *writer = before;
                    fallback(request, writer)
                }
                found => found,
            }
        })
    }

    /// The limit does not apply to a request that lacks this key.
    pub fn or_skip(self) -> Self {
        self.or(Self::reading(|_, _| Err(KeyError::Skip)))
    }

    /// A request that lacks this key gets a 400.
    pub fn or_refuse(self) -> Self {
        let miss = KeyError::bad_request("the request lacks the key that it is limited by");
        self.or(Self::reading(move |_, _| Err(miss.clone())))
    }

    fn join(
        mut self,
        other: Self,
        read: impl Fn(&Read<R>, &Read<R>, &R, &mut KeyWriter) -> Result<(), KeyError>
        + Send
        + Sync
        + 'static,
    ) -> Self {
        self.lookups.extend(other.lookups);
        self.advisors.extend(other.advisors);
        Self {
            read: Arc::new(move |request, writer| read(&self.read, &other.read, request, writer)),
            lookups: self.lookups,
            advisors: self.advisors,
            error: self.error.or(other.error),
            peer_prefix: None,
        }
    }

    /// The fingerprint of the request's key. Never [`KeyError::Absent`].
    #[inline(always)]
    pub(crate) fn of(&self, request: &R, mut writer: KeyWriter) -> Result<u64, KeyError> {
        match (self.read)(request, &mut writer) {
            Ok(()) | Err(KeyError::Absent) => Ok(writer.finish()),
            Err(miss) => Err(miss),
        }
    }

    /// The request's key as people would write it.
    pub(crate) fn text(&self, request: &R) -> Option<String> {
        let mut writer = KeyWriter::text();
        matches!((self.read)(request, &mut writer), Ok(()) | Err(KeyError::Absent))
            .then(|| writer.into_text())?
    }

    /// Does the async work that [`Key::of`] reads the result of.
    pub(crate) async fn look_up(&self, request: &mut R) {
        for lookup in &self.lookups {
            lookup(request).await;
        }
    }

    pub(crate) fn advise(&self, refused: &R) {
        self.advisors.iter().for_each(|advisor| advisor(refused));
    }

    pub(crate) fn check(&self) -> Result<(), ConfigError> {
        self.error.clone().map_or(Ok(()), Err)
    }
}

/// Requests that give two values where either could be read share one bucket. They must not
/// count as lacking the key, or a second value would lead to the fallback.
pub(super) fn write_ambiguous(key: &mut KeyWriter) -> Result<(), KeyError> {
    key.show("(ambiguous)");
    key.part(PartKind::Ambiguous, 0);
    Ok(())
}

opaque_debug!(Key<R>);

/// Something that users work out from a request.
pub(crate) type Reader<R, T> = Arc<dyn Fn(&R) -> T + Send + Sync>;
