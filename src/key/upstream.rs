//! Which server an outbound request is for.

use http::Uri;
use http::uri::Scheme;

use super::value::{KeyValue, KeyWriter};

/// Requests with no host in their URI, as on a tonic channel, are all for one.
pub(crate) struct Upstream<'a>(pub(crate) &'a Uri);

impl KeyValue for Upstream<'_> {
    fn write(&self, key: &mut KeyWriter) {
        let usual_port = if self.0.scheme() == Some(&Scheme::HTTPS) { 443 } else { 80 };
        let (host, port) =
            (self.0.host().unwrap_or_default(), self.0.port_u16().unwrap_or(usual_port));
        if host.bytes().any(|byte| byte.is_ascii_uppercase()) {
            (host.to_ascii_lowercase(), port).write(key);
        } else {
            (host, port).write(key);
        }
    }
}
