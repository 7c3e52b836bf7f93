//! What HTTP and gRPC look like on the wire: addresses, headers, answers, bodies and outcomes.

use std::any::Any;

use http::request::Parts;

/// The request's head if it is HTTP. The check is settled at compile time.
#[inline]
pub(crate) fn as_http<R: 'static>(head: &R) -> Option<&Parts> {
    (head as &dyn Any).downcast_ref()
}

#[inline]
pub(crate) fn as_http_mut<R: 'static>(head: &mut R) -> Option<&mut Parts> {
    (head as &mut dyn Any).downcast_mut()
}
