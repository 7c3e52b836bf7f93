//! The error for a setting that cannot work.

use std::fmt;

/// A setting that cannot work. The message names the setting and the fix.
#[derive(Clone, PartialEq, Eq)]
pub struct ConfigError {
    message: String,
}

impl ConfigError {
    pub(crate) fn new(message: impl Into<String>) -> Self {
        Self { message: message.into() }
    }

    pub(crate) fn in_limit(self, name: &str) -> Self {
        Self::new(format!("limit {name:?}: {self}"))
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

// `unwrap` and a failing `main` print `Debug`, so it reads like the message.
impl fmt::Debug for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ConfigError({self})")
    }
}

impl std::error::Error for ConfigError {}

/// Fails with `message` unless the setting `holds`.
pub(crate) fn require(holds: bool, message: &str) -> Result<(), ConfigError> {
    if holds { Ok(()) } else { Err(ConfigError::new(message)) }
}

/// Names go into headers, JSON, logs and Redis keys as they are, so none needs escaping.
pub(crate) fn check_name(name: &str) -> Result<(), ConfigError> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b" _-./".contains(&byte);
    require(
        (1..=64).contains(&name.len()) && name.bytes().all(is_plain),
        "a name must be 1 to 64 ASCII letters, digits, spaces or any of _ - . /",
    )
}

/// What the one-line constructors do with a bad setting.
#[track_caller]
pub(crate) fn or_panic<T>(built: Result<T, ConfigError>) -> T {
    match built {
        Ok(value) => value,
        Err(error) => panic!("{error}"),
    }
}

/// The error of a service that is not HTTP, or is outbound. It may hold a
/// [`Rejection`](crate::Rejection).
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
