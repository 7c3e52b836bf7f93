//! Quotas that depend on the request.

use std::sync::Arc;

use http::request::Parts;

use super::key::{Key, KeyError, Reader};
use super::value::{KeyValue, KeyWriter, fingerprint};
use crate::error::{ConfigError, require};
use crate::quota::Quota;

/// Gives different requests different quotas, or different concurrency limits.
///
/// ```
/// # use tower_weir::*;
/// # struct User { plan: String }
/// let plans = Plans::by(Key::extension_ref(|user: &User| user.plan.as_str()))
///     .plan("internal", Quota::unlimited())
///     .plan("pro", Quota::per_minute(6_000))
///     .otherwise(Quota::per_minute(60));
/// ```
///
/// A key that changes plan keeps what it has spent.
#[must_use]
pub struct Plans<R = Parts, T = Quota> {
    chooser: Chooser<R, T>,
    named: Vec<(u64, T)>,
    otherwise: Option<T>,
}

pub(crate) enum Chooser<R, T> {
    Fixed,
    ByName(Key<R>),
    Lookup(Reader<R, Option<T>>),
}

pub(crate) enum Choice<T> {
    Otherwise,
    /// The fingerprint of a name, which may be no plan's.
    Named(u64),
    LookedUp(T),
}

/// The same for every request.
impl<R, T> From<T> for Plans<R, T> {
    fn from(value: T) -> Self {
        Self { chooser: Chooser::Fixed, named: Vec::new(), otherwise: Some(value) }
    }
}

impl<T: Clone + Send + Sync + 'static> Plans<Parts, T> {
    /// Uses the [`Quota`] that the application looked up and put in the request's extensions.
    pub fn from_extension() -> Self {
        Self::lookup(|request| request.extensions.get().cloned())
    }
}

impl<R: 'static, T> Plans<R, T> {
    /// Chooses among named [plans](Self::plan) by the value of `name`.
    pub fn by(name: Key<R>) -> Self {
        Self { chooser: Chooser::ByName(name), named: Vec::new(), otherwise: None }
    }

    /// Uses whatever `lookup` returns.
    pub fn lookup(lookup: impl Fn(&R) -> Option<T> + Send + Sync + 'static) -> Self {
        Self { chooser: Chooser::Lookup(Arc::new(lookup)), named: Vec::new(), otherwise: None }
    }

    /// Adds a named plan.
    pub fn plan(mut self, name: impl KeyValue, value: T) -> Self {
        self.named.push((fingerprint(&name), value));
        self
    }

    /// What every other request gets. It must be set.
    pub fn otherwise(self, value: T) -> Self {
        Self { otherwise: Some(value), ..self }
    }

    /// The chooser, the named plans sorted by fingerprint, and the rest's.
    #[expect(clippy::type_complexity, reason = "taken apart at once")]
    pub(crate) fn into_parts(mut self) -> Result<(Chooser<R, T>, Vec<(u64, T)>, T), ConfigError> {
        self.named.sort_by_key(|(name, _)| *name);
        require(
            self.named.windows(2).all(|pair| pair[0].0 != pair[1].0),
            "two plans have the same name; remove one",
        )?;
        match &self.chooser {
            Chooser::ByName(key) => key.check()?,
            _ => {
                require(self.named.is_empty(), "named plans need Plans::by, which finds the name")?
            }
        }
        let unset =
            || ConfigError::new("the plans do not cover every request; add Plans::otherwise");
        Ok((self.chooser, self.named, self.otherwise.ok_or_else(unset)?))
    }
}

impl<R: 'static, T> Chooser<R, T> {
    #[inline]
    pub(crate) fn choose(&self, request: &R) -> Result<Choice<T>, KeyError> {
        Ok(match self {
            Self::Fixed => Choice::Otherwise,
            Self::ByName(key) => Choice::Named(key.of(request, KeyWriter::new())?),
            Self::Lookup(lookup) => lookup(request).map_or(Choice::Otherwise, Choice::LookedUp),
        })
    }

    pub(crate) fn is_fixed(&self) -> bool {
        matches!(self, Self::Fixed)
    }

    pub(crate) fn key(&self) -> Option<&Key<R>> {
        if let Self::ByName(key) = self { Some(key) } else { None }
    }
}

opaque_debug!(Plans<R, T>);
