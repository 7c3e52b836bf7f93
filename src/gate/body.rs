//! The one response body: ours or the inner service's, holding a ticket until it ends.

use std::mem;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use http::header::CONTENT_LENGTH;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;

use crate::concurrency::pool::Permit;
use crate::http::grpc;
use crate::http::grpc_web::WebFrames;
use crate::http::response_head::ResponseHead;
use crate::outcome::Outcome;

pin_project! {
    /// The body of a response that has passed a layer: the inner service's, or a refusal's.
    pub struct ResponseBody<B> {
        #[pin]
        kind: BodyKind<B>,
    }
}

pin_project! {
    #[project = KindProjection]
    enum BodyKind<B> {
        Inner { #[pin] body: B, hold: BodyGuard },
        Refusal { text: Bytes },
    }
}

/// What lasts as long as a body. Dropping it before the end is a cancellation.
#[derive(Default)]
pub struct BodyGuard(Held);

#[derive(Default)]
enum Held {
    #[default]
    Nothing,
    Permit(#[expect(dead_code, reason = "kept to be dropped")] Permit),
    EndWatch(Box<EndWatch>),
    Both(Box<[BodyGuard; 2]>),
}

struct EndWatch {
    outcome: Option<Outcome>,
    /// hyper drops a body, without polling it to its end, once it has the promised length.
    bytes_left: Option<u64>,
    web: Option<WebFrames>,
    finish: Box<dyn FnOnce(Outcome) + Send + Sync>,
}

impl BodyGuard {
    #[inline]
    pub(crate) fn permit(permit: Permit, reply: &ResponseHead<'_>) -> Self {
        if reply.has_ended() { Self::default() } else { Self(Held::Permit(permit)) }
    }

    /// Calls `finish` when the body ends.
    pub(crate) fn until_end(
        reply: &ResponseHead<'_>,
        finish: impl FnOnce(Outcome) + Send + Sync + 'static,
    ) -> Self {
        let length = reply.headers.get(CONTENT_LENGTH);
        let bytes_left = length.and_then(|length| length.to_str().ok()?.parse().ok());
        let outcome = reply.outcome();
        let web = outcome.is_none().then(|| WebFrames::of(reply.headers)).flatten();
        let watch = EndWatch { outcome, bytes_left, web, finish: Box::new(finish) };
        let mut hold = Self(Held::EndWatch(Box::new(watch)));
        if reply.has_ended() || bytes_left == Some(0) {
            hold.end();
        }
        hold
    }

    /// Calls `finish` as soon as the outcome is known: now, or at a gRPC call's trailers.
    pub(crate) fn until_outcome(
        reply: &ResponseHead<'_>,
        finish: impl FnOnce(Outcome) + Send + Sync + 'static,
    ) -> Self {
        match reply.outcome() {
            Some(outcome) => {
                finish(outcome);
                Self::default()
            }
            None => Self::until_end(reply, finish),
        }
    }

    pub(crate) fn and(self, other: Self) -> Self {
        match (&self.0, &other.0) {
            (Held::Nothing, _) => other,
            (_, Held::Nothing) => self,
            _ => Self(Held::Both([self, other].into())),
        }
    }

    /// Whether `frame` is the body's last.
    fn observe(&mut self, frame: &Frame<impl Buf>) -> bool {
        if let Held::Both(both) = &mut self.0 {
            return both[0].observe(frame) | both[1].observe(frame);
        }
        let Held::EndWatch(watch) = &mut self.0 else { return frame.is_trailers() };
        if let Some(trailers) = frame.trailers_ref() {
            watch.outcome = watch.outcome.or(grpc::status(trailers).map(Outcome::Grpc));
        } else if let Some(data) = frame.data_ref() {
            watch.bytes_left =
                watch.bytes_left.map(|left| left.saturating_sub(data.remaining() as u64));
            watch.web.iter_mut().for_each(|web| web.read(data.chunk()));
        }
        let needs_trailers = watch.outcome.is_none() && watch.web.is_none();
        frame.is_trailers() || (watch.bytes_left == Some(0) && !needs_trailers)
    }

    fn end(&mut self) {
        match mem::take(&mut self.0) {
            Held::EndWatch(watch) => {
                let status = watch.web.as_ref().map_or(grpc::UNKNOWN, WebFrames::status);
                (watch.finish)(watch.outcome.unwrap_or(Outcome::Grpc(status)))
            }
            Held::Both(mut both) => both.iter_mut().for_each(Self::end),
            _ => {}
        }
    }
}

impl<B> ResponseBody<B> {
    #[inline]
    pub(crate) fn inner(body: B, hold: BodyGuard) -> Self {
        Self { kind: BodyKind::Inner { body, hold } }
    }

    #[inline]
    pub(crate) fn refusal(text: Bytes) -> Self {
        Self { kind: BodyKind::Refusal { text } }
    }
}

/// An empty body.
impl<B> Default for ResponseBody<B> {
    fn default() -> Self {
        Self::refusal(Bytes::new())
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
            KindProjection::Refusal { text } if text.is_empty() => Poll::Ready(None),
            KindProjection::Refusal { text } => {
                Poll::Ready(Some(Ok(Frame::data(mem::take(text).into()))))
            }
            KindProjection::Inner { body, hold: BodyGuard(Held::Nothing) } => body.poll_frame(cx),
            KindProjection::Inner { mut body, hold } => {
                let next = ready!(body.as_mut().poll_frame(cx));
                match &next {
                    Some(Ok(frame)) if !hold.observe(frame) && !body.is_end_stream() => {}
                    // A client can make a body fail, so that earns no refund.
                    Some(Err(_)) => *hold = BodyGuard::default(),
                    _ => hold.end(),
                }
                Poll::Ready(next)
            }
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.kind {
            BodyKind::Inner { body, .. } => body.is_end_stream(),
            BodyKind::Refusal { text } => text.is_empty(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.kind {
            BodyKind::Inner { body, .. } => body.size_hint(),
            BodyKind::Refusal { text } => SizeHint::with_exact(text.len() as u64),
        }
    }
}

opaque_debug!(BodyGuard, ResponseBody<B>);
