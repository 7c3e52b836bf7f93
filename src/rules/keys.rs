//! Keys as a rules file names them.

use http::request::Parts;

use super::paths::{capture, has_parameter};
use super::values::{List, Spelled, Text};
use crate::error::{ConfigError, require};
use crate::http::pattern::Pattern;
use crate::key::client_ip::ClientIp;
use crate::key::key::Key;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Source {
    Ip,
    Route,
    Method,
    Host,
    GrpcMethod,
    Header(String),
    Query(String),
    Cookie(String),
    Param(String),
    /// These two are for `key_absent`.
    Skip,
    Refuse,
}

impl Spelled for Source {
    fn read(text: &str) -> Result<Self, String> {
        let (kind, name) =
            text.split_once(':').map_or((text, ""), |(kind, name)| (kind.trim(), name.trim()));
        Ok(match (kind.to_lowercase().replace('_', "-").as_str(), name) {
            ("ip", "") => Self::Ip,
            ("route", "") => Self::Route,
            ("method", "") => Self::Method,
            ("host", "") => Self::Host,
            ("grpc-method", "") => Self::GrpcMethod,
            ("skip", "") => Self::Skip,
            ("refuse", "") => Self::Refuse,
            ("header", _) if http::HeaderName::try_from(name).is_ok() => {
                Self::Header(name.to_lowercase())
            }
            ("query", _) if !name.is_empty() => Self::Query(name.into()),
            ("cookie", _) if !name.is_empty() => Self::Cookie(name.into()),
            ("param", _) if !name.is_empty() => Self::Param(name.into()),
            _ => {
                return Err(format!(
                    "{text:?} is not a key; use ip, route, method, host, grpc-method, header:NAME, \
                     query:NAME, cookie:NAME or param:NAME, one to an entry"
                ));
            }
        })
    }

    fn spell(&self) -> String {
        match self {
            Self::Header(name) => format!("header:{name}"),
            Self::Query(name) => format!("query:{name}"),
            Self::Cookie(name) => format!("cookie:{name}"),
            Self::Param(name) => format!("param:{name}"),
            Self::GrpcMethod => "grpc-method".into(),
            plain => format!("{plain:?}").to_lowercase(),
        }
    }
}

impl Source {
    /// `setting` is the key of the file that names this source.
    pub(super) fn key(
        &self,
        setting: &'static str,
        client: &ClientIp,
        paths: &List<Text<Pattern>>,
    ) -> Result<Key, ConfigError> {
        let patterns: Vec<_> = paths.0.iter().map(|pattern| pattern.0.clone()).collect();
        Ok(match self.clone() {
            Self::Ip => client.clone().into(),
            Self::Method => Key::method(),
            Self::Host => Key::host(),
            Self::GrpcMethod => Key::grpc_method(),
            Self::Header(name) => Key::header(name),
            Self::Query(name) => Key::query(name),
            Self::Cookie(name) => Key::cookie(name),
            #[cfg(feature = "axum")]
            Self::Route if patterns.is_empty() => Key::route(),
            Self::Route => {
                require(
                    !patterns.is_empty(),
                    setting,
                    "the key route needs the rule's paths; add paths",
                )?;
                Key::from_fn(move |request: &Parts| {
                    patterns
                        .iter()
                        .find(|pattern| capture(pattern, request.uri.path(), "").is_some())
                        .map(|pattern| pattern.text.clone())
                })
            }
            Self::Param(name) => {
                let is_named = !patterns.is_empty()
                    && patterns.iter().all(|pattern| has_parameter(pattern, &name));
                require(
                    is_named,
                    setting,
                    &format!("the key param:{name} needs {{{name}}} in each of the rule's paths"),
                )?;
                Key::from_fn(move |request: &Parts| {
                    patterns.iter().find_map(|pattern| capture(pattern, request.uri.path(), &name))
                })
            }
            Self::Skip | Self::Refuse => {
                return Err(ConfigError::new(
                    setting,
                    "skip and refuse are no key; give them as key_absent",
                ));
            }
        })
    }
}
