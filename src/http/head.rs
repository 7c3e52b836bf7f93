//! Tells an HTTP request's head from other types of request. The check is settled at compile time.

use std::any::Any;

use http::request::Parts;

#[inline]
pub(crate) fn as_http<R: 'static>(head: &R) -> Option<&Parts> {
    (head as &dyn Any).downcast_ref()
}

#[inline]
pub(crate) fn as_http_mut<R: 'static>(head: &mut R) -> Option<&mut Parts> {
    (head as &mut dyn Any).downcast_mut()
}
