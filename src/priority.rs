//! How important a request is.

/// How important a request is. The less important are refused first and served last.
///
/// A request's priority is what the builder's `priority` closure returns. Without one, it is the
/// `Priority` in an HTTP request's extensions, or else [`Normal`](Self::Normal).
///
/// ```
/// # use tower_weir::*;
/// let layer = ConcurrencyLimitLayer::builder(None)
///     .adaptive()
///     .priority(|request| if request.uri == "/pay" { Priority::High } else { Priority::Normal })
///     .build()?;
/// # Ok::<(), ConfigError>(())
/// ```
#[expect(clippy::exhaustive_enums, reason = "the four levels are fixed, and users match on them")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Priority {
    /// Can be done without: recommendations, prefetching, batch jobs.
    Low,
    /// Everything that has no other priority.
    #[default]
    Normal,
    /// What users wait for, such as a login.
    High,
    /// The last to be refused, such as a payment.
    Critical,
}

impl Priority {
    pub(crate) const LEVELS: usize = Self::Critical as usize + 1;
}
