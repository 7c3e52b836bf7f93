//! What HTTP and gRPC look like on the wire: addresses, headers, answers, bodies and outcomes.

mod answer;
mod body;
mod client_ip;
mod forwarded;
pub(crate) mod grpc;
mod grpc_web;
pub(crate) mod quota_headers;
mod reply;
mod upstream;

use std::any::Any;

pub(crate) use answer::Answers;
pub(crate) use body::Hold;
pub use body::ResponseBody;
pub use client_ip::ClientIp;
pub(crate) use client_ip::{NO_PEER, Ranges, peer};
use http::request::Parts;
pub use quota_headers::QuotaHeaders;
pub(crate) use quota_headers::{Item, Label};
#[cfg(feature = "rules")]
pub(crate) use reply::outcome_of_refusal;
pub(crate) use reply::{Reply, load_of_error, outcome_of_error};
pub(crate) use upstream::Upstream;

/// The request's head if it is HTTP. The check is settled at compile time.
#[inline]
pub(crate) fn as_http<R: 'static>(head: &R) -> Option<&Parts> {
    (head as &dyn Any).downcast_ref()
}

#[inline]
pub(crate) fn as_http_mut<R: 'static>(head: &mut R) -> Option<&mut Parts> {
    (head as &mut dyn Any).downcast_mut()
}
