//! How to reach a request's head and how to refuse, for each kind of service.

use std::any::Any;

use http::request::Parts;
use http::{Extensions, HeaderMap, Method, Request, Response};
use http_body::Body;

use super::body::{BodyGuard, ResponseBody};
use super::common::Common;
use super::gate::{Refusal, Ticket};
use crate::error::BoxError;
use crate::http::response_head::ResponseHead;
use crate::outcome::Outcome;
use crate::rejection::{Origin, Rejection};

/// What can be seen of an HTTP request without taking it apart, which copies it twice.
#[derive(Clone, Copy, Debug)]
pub struct Outline<'a> {
    pub(crate) method: &'a Method,
    pub(crate) headers: &'a HeaderMap,
    pub(crate) extensions: &'a Extensions,
}

impl<'a> Outline<'a> {
    #[inline(always)]
    fn of<B>(request: &'a Request<B>) -> Self {
        Self {
            method: request.method(),
            headers: request.headers(),
            extensions: request.extensions(),
        }
    }
}

/// For a service from `Req` to `Result<Res, Err>`.
#[diagnostic::on_unimplemented(
    message = "this layer is for `{Self}` requests, and cannot wrap a service of `{Req}`",
    note = "`new`, `keyed` and `builder` are for services from `http::Request` to \
            `http::Response`; for any other, use `builder_for::<YourRequest>()`, and give the \
            service an error that converts to `BoxError`"
)]
pub trait Transport<Req, Res, Err> {
    type Head;
    type Rest;
    type Response;
    type Error;

    fn outline(_request: &Req) -> Option<Outline<'_>> {
        None
    }

    fn split(request: Req) -> (Self::Head, Self::Rest);

    fn join(head: Self::Head, rest: Self::Rest) -> Req;

    fn error(error: Err) -> Self::Error;

    fn refuse(
        refusal: Refusal,
        head: &Self::Head,
        common: &Common<Self::Head>,
    ) -> Result<Self::Response, Self::Error>;

    fn respond(
        result: Result<Res, Err>,
        ticket: Option<impl Ticket>,
    ) -> Result<Self::Response, Self::Error>;
}

#[inline(always)]
fn with_ticket<B: Body>(
    response: Response<B>,
    ticket: Option<impl Ticket>,
) -> Response<ResponseBody<B>> {
    let hold = match ticket {
        Some(ticket) => ticket.hold(&ResponseHead::of(&response)),
        None => BodyGuard::default(),
    };
    let (head, body) = response.into_parts();
    Response::from_parts(head, ResponseBody::inner(body, hold))
}

fn failed(error: impl Into<BoxError>, ticket: Option<impl Ticket>) -> BoxError {
    let error = error.into();
    if let Some(ticket) = ticket {
        ticket.fail(&*error);
    }
    error
}

/// A `Budget`'s refusal that a handler has passed up with `?`.
fn handlers_refusal(error: &dyn Any) -> Option<&Rejection> {
    let boxed = || Rejection::find(&**error.downcast_ref::<BoxError>()?);
    error
        .downcast_ref::<Rejection>()
        .or_else(boxed)
        .filter(|rejection| rejection.origin == Origin::Caller)
}

/// An HTTP server: a refusal is a response, and the error type stays as it is.
impl<ReqBody, B: Body, Err: 'static> Transport<Request<ReqBody>, Response<B>, Err> for Parts {
    type Head = Parts;
    type Rest = ReqBody;
    type Response = Response<ResponseBody<B>>;
    type Error = Err;

    #[inline(always)]
    fn outline(request: &Request<ReqBody>) -> Option<Outline<'_>> {
        Some(Outline::of(request))
    }

    #[inline(always)]
    fn split(request: Request<ReqBody>) -> (Parts, ReqBody) {
        request.into_parts()
    }

    #[inline(always)]
    fn join(head: Parts, body: ReqBody) -> Request<ReqBody> {
        Request::from_parts(head, body)
    }

    fn error(error: Err) -> Err {
        error
    }

    #[inline(always)]
    fn refuse(
        refusal: Refusal,
        head: &Parts,
        common: &Common<Parts>,
    ) -> Result<Self::Response, Err> {
        let answers = refusal.answers.as_deref().unwrap_or(&common.options.answers);
        let response = answers.answer(refusal.rejection, refusal.headers, Some(head));
        Ok(response.map(ResponseBody::refusal))
    }

    #[inline(always)]
    fn respond(
        result: Result<Response<B>, Err>,
        ticket: Option<impl Ticket>,
    ) -> Result<Self::Response, Err> {
        match result {
            Ok(mut response) => {
                if let Some(ticket) = &ticket {
                    ticket.annotate(response.headers_mut());
                }
                Ok(with_ticket(response, ticket))
            }
            Err(error) => {
                match (ticket, handlers_refusal(&error)) {
                    (Some(ticket), Some(rejection)) => ticket.fail(rejection),
                    (ticket, _) => ticket.finish(Outcome::Error),
                }
                Err(error)
            }
        }
    }
}

/// An HTTP client: a refusal is an error, as the server said no such thing.
#[derive(Debug)]
pub struct Client;

impl<ReqBody, B: Body, Err: Into<BoxError>> Transport<Request<ReqBody>, Response<B>, Err>
    for Client
{
    type Head = Parts;
    type Rest = ReqBody;
    type Response = Response<ResponseBody<B>>;
    type Error = BoxError;

    #[inline(always)]
    fn outline(request: &Request<ReqBody>) -> Option<Outline<'_>> {
        Some(Outline::of(request))
    }

    fn split(request: Request<ReqBody>) -> (Parts, ReqBody) {
        request.into_parts()
    }

    fn join(head: Parts, body: ReqBody) -> Request<ReqBody> {
        Request::from_parts(head, body)
    }

    fn error(error: Err) -> BoxError {
        error.into()
    }

    fn refuse(refusal: Refusal, _: &Parts, _: &Common<Parts>) -> Result<Self::Response, BoxError> {
        Err(refusal.rejection.into())
    }

    fn respond(
        result: Result<Response<B>, Err>,
        ticket: Option<impl Ticket>,
    ) -> Result<Self::Response, BoxError> {
        match result {
            Ok(response) => Ok(with_ticket(response, ticket)),
            Err(error) => Err(failed(error, ticket)),
        }
    }
}

/// Anything else: the request is its own head, and a refusal is an error.
impl<R, Res, Err: Into<BoxError>> Transport<R, Res, Err> for R {
    type Head = R;
    type Rest = ();
    type Response = Res;
    type Error = BoxError;

    fn split(request: R) -> (R, ()) {
        (request, ())
    }

    fn join(request: R, (): ()) -> R {
        request
    }

    fn error(error: Err) -> BoxError {
        error.into()
    }

    fn refuse(refusal: Refusal, _: &R, _: &Common<R>) -> Result<Res, BoxError> {
        Err(refusal.rejection.into())
    }

    #[inline(always)]
    fn respond(result: Result<Res, Err>, ticket: Option<impl Ticket>) -> Result<Res, BoxError> {
        match result {
            Ok(response) => {
                if let Some(ticket) = ticket {
                    ticket.finish(Outcome::Ok);
                }
                Ok(response)
            }
            Err(error) => Err(failed(error, ticket)),
        }
    }
}
