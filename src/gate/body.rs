//! The one response body: the inner service's with its guard, or a refusal's.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use super::guard::BodyGuard;
use crate::http::answer_body::AnswerBody;

pin_project! {
    /// The body of a response that has passed a layer: the inner service's, or a refusal's.
    ///
    /// ```
    /// # use tower_weir::*;
    /// // This is what a service that answers with a `String` returns behind a layer.
    /// type Limited = http::Response<ResponseBody<String>>;
    /// ```
    pub struct ResponseBody<B> {
        #[pin]
        kind: BodyKind<B>,
    }
}

pin_project! {
    #[project = KindProjection]
    enum BodyKind<B> {
        Inner { #[pin] body: B, guard: BodyGuard },
        Answer { #[pin] body: AnswerBody },
    }
}

impl<B> ResponseBody<B> {
    #[inline]
    pub(super) fn inner(body: B, guard: BodyGuard) -> Self {
        Self { kind: BodyKind::Inner { body, guard } }
    }

    #[inline]
    pub(super) fn answer(body: AnswerBody) -> Self {
        Self { kind: BodyKind::Answer { body } }
    }
}

/// An empty body.
impl<B> Default for ResponseBody<B> {
    fn default() -> Self {
        Self::answer(AnswerBody::default())
    }
}

impl<B> Body for ResponseBody<B>
where
    B: Body,
    B::Data: From<Bytes>,
{
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        match self.project().kind.project() {
            KindProjection::Answer { body } => {
                let next = ready!(body.poll_frame(cx));
                Poll::Ready(next.map(|Ok(frame)| Ok(frame.map_data(Into::into))))
            }
            KindProjection::Inner { body, guard } if guard.is_empty() => body.poll_frame(cx),
            KindProjection::Inner { mut body, guard } => {
                let next = ready!(body.as_mut().poll_frame(cx));
                match &next {
                    Some(Ok(frame)) if !guard.on_frame(frame) && !body.is_end_stream() => {}
                    // A client can make a body fail, so that is a cancellation and earns no refund.
                    Some(Err(_)) => *guard = BodyGuard::default(),
                    _ => guard.end(),
                }
                Poll::Ready(next)
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.kind {
            BodyKind::Inner { body, .. } => body.is_end_stream(),
            BodyKind::Answer { body } => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.kind {
            BodyKind::Inner { body, .. } => body.size_hint(),
            BodyKind::Answer { body } => body.size_hint(),
        }
    }
}

opaque_debug!(ResponseBody<B>);
