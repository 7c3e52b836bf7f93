//! The hash that stands for a key.

/// The 64 bits that stand for a key. The key's text is not kept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct KeyHash(pub(crate) u64);

impl KeyHash {
    /// The one key of a limit that has no keys.
    pub(crate) const NONE: Self = Self(0);
}
