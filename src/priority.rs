//! How important a request is.

/// How important a request is. The less important are refused first and served last.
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
