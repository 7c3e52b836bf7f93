//! How a request turned out.

use std::error::Error;

use http::{Extensions, HeaderMap, Response, StatusCode};
use http_body::Body;

use super::grpc;
use crate::rejection::{Origin, Rejection};

/// How a request that was let through turned out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// An HTTP response with this status.
    Http(StatusCode),
    /// A gRPC response with this status code.
    Grpc(u8),
    /// A service that is not HTTP returned `Ok`.
    Ok,
    /// The service returned `Err`.
    Error,
    /// A layer of this crate, further in, refused it.
    Refused,
}

impl Outcome {
    /// Whether it is an error, an HTTP status from 400 up, or a gRPC status other than OK.
    pub fn is_failure(self) -> bool {
        match self {
            Self::Http(status) => status.as_u16() >= 400,
            Self::Grpc(code) => code != grpc::OK,
            Self::Error => true,
            Self::Ok | Self::Refused => false,
        }
    }

    pub(crate) fn of_error(error: &(dyn Error + 'static)) -> Self {
        if is_by_layer(error.downcast_ref()) { Self::Refused } else { Self::Error }
    }
}

#[inline]
fn is_by_layer(rejection: Option<&Rejection>) -> bool {
    rejection.is_some_and(|rejection| rejection.origin == Origin::Layer)
}

/// A response whose head has come. Its outcome is worked out only if asked for.
#[derive(Debug)]
pub struct Reply<'a> {
    status: StatusCode,
    pub(crate) headers: &'a HeaderMap,
    extensions: &'a Extensions,
    /// Whether the body has nothing more to give.
    pub(crate) ended: bool,
}

impl<'a> Reply<'a> {
    #[inline]
    pub(crate) fn of(response: &'a Response<impl Body>) -> Self {
        Self {
            status: response.status(),
            headers: response.headers(),
            extensions: response.extensions(),
            ended: response.body().is_end_stream(),
        }
    }

    #[inline]
    pub(crate) fn is_refusal(&self) -> bool {
        is_by_layer(self.extensions.get())
    }

    /// `None` for a gRPC call whose status is to come in the trailers.
    pub(crate) fn outcome(&self) -> Option<Outcome> {
        if self.is_refusal() {
            Some(Outcome::Refused)
        } else if self.status == StatusCode::OK && grpc::content_type(self.headers).is_some() {
            grpc::status(self.headers).map(Outcome::Grpc)
        } else {
            Some(Outcome::Http(self.status))
        }
    }
}
