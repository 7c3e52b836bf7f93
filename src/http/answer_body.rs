//! The body of a refusal, and the responses that users may give in its place.

use std::convert::Infallible;
use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::Response;
use http_body::{Body, Frame, SizeHint};

#[cfg(feature = "axum")]
use crate::util::sync::Mutex;

pub enum AnswerBody {
    Whole(Bytes),
    /// The mutex only makes it `Sync`, which axum's body is not.
    #[cfg(feature = "axum")]
    Axum(Box<Mutex<axum::body::Body>>),
}

impl Default for AnswerBody {
    fn default() -> Self {
        Self::Whole(Bytes::new())
    }
}

impl From<Bytes> for AnswerBody {
    fn from(bytes: Bytes) -> Self {
        Self::Whole(bytes)
    }
}

impl Body for AnswerBody {
    type Data = Bytes;
    /// It stands in for the inner service's body, whose type of error cannot be made here.
    type Error = Infallible;

    #[cfg_attr(not(feature = "axum"), expect(unused_variables, reason = "bytes are always ready"))]
    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        let frame = match self.get_mut() {
            Self::Whole(bytes) => (!bytes.is_empty()).then(|| Frame::data(mem::take(bytes))),
            #[cfg(feature = "axum")]
            Self::Axum(body) => std::task::ready!(Pin::new(&mut *body.lock()).poll_frame(cx))
                .transpose()
                .inspect_err(|error| tracing::warn!(%error, "the body from respond_with failed"))
                .unwrap_or_default(),
        };
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Whole(bytes) => bytes.is_empty(),
            #[cfg(feature = "axum")]
            Self::Axum(body) => body.lock().is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            #[cfg(feature = "axum")]
            Self::Axum(body) => body.lock().size_hint(),
        }
    }
}

/// What a `respond_with` closure may return. `Via` is inferred, and only keeps the implementations
/// apart.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a response",
    note = "return an `http::Response` of text or bytes, or anything that is axum's `IntoResponse`"
)]
pub trait IntoAnswer<Via> {
    fn into_answer(self) -> Response<AnswerBody>;
}

macro_rules! whole_bodies {
    ($($(#[$condition:meta])? $body:ty),+) => {$(
        $(#[$condition])?
        impl IntoAnswer<Bytes> for Response<$body> {
            fn into_answer(self) -> Response<AnswerBody> {
                self.map(|body| AnswerBody::Whole(body.into()))
            }
        }
    )+};
}

// A response of a `String` is `IntoResponse` too, and must have only one implementation.
whole_bodies!(
    &'static str,
    &'static [u8],
    Vec<u8>,
    Box<[u8]>,
    Bytes,
    bytes::BytesMut,
    #[cfg(not(feature = "axum"))]
    String
);

#[cfg(feature = "axum")]
impl<T: axum::response::IntoResponse> IntoAnswer<axum::body::Body> for T {
    fn into_answer(self) -> Response<AnswerBody> {
        self.into_response().map(|body| AnswerBody::Axum(Mutex::new(body).into()))
    }
}

opaque_debug!(AnswerBody);
