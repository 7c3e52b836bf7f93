//! The one place that words a refusal, for HTTP and for gRPC.

use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Response, StatusCode};

use super::answer_body::AnswerBody;
use super::grpc;
use crate::reason::Reason;
use crate::rejection::Rejection;
use crate::time::Span;

type Hook = Arc<dyn Fn(&Rejection, &Parts) -> Response<AnswerBody> + Send + Sync>;

/// How a layer answers the requests that it refuses.
#[derive(Clone, Default)]
pub struct Answers {
    pub(crate) status: Option<StatusCode>,
    pub(crate) grpc_code: Option<u8>,
    pub(crate) hook: Option<Hook>,
}

impl Answers {
    pub(crate) fn is_custom(&self) -> bool {
        self.status.is_some() || self.grpc_code.is_some() || self.hook.is_some()
    }

    /// `headers` holds the quota headers, if any.
    pub(crate) fn answer(
        &self,
        rejection: Rejection,
        mut headers: HeaderMap,
        request: Option<&Parts>,
    ) -> Response<AnswerBody> {
        let (status, code) = self.codes(rejection.reason());
        let mut response = Response::new(AnswerBody::default());
        if let Some(wait) = rejection.retry_after {
            headers.insert(RETRY_AFTER, seconds_header(wait));
        }
        if let Some(kind) = request.and_then(|request| grpc::content_type(&request.headers)) {
            headers.insert(CONTENT_TYPE, HeaderValue::from_static(kind));
            grpc::write_status(&mut headers, code, &message(&rejection), rejection.retry_after);
            *response.headers_mut() = headers;
        } else if let Some((hook, request)) = self.hook.as_ref().zip(request)
            && rejection.reason().is_limiting()
        {
            response = hook(&rejection, request);
            for (name, value) in &headers {
                response.headers_mut().entry(name).or_insert_with(|| value.clone());
            }
        } else {
            const PROBLEM: HeaderValue = HeaderValue::from_static("application/problem+json");
            headers.insert(CONTENT_TYPE, PROBLEM);
            *response.headers_mut() = headers;
            *response.status_mut() = status;
            *response.body_mut() = problem(&rejection, status).into();
        }
        response.extensions_mut().insert(rejection);
        response
    }

    fn codes(&self, reason: Reason) -> (StatusCode, u8) {
        match reason {
            Reason::Unavailable | Reason::BreakerOpen => {
                (StatusCode::SERVICE_UNAVAILABLE, grpc::UNAVAILABLE)
            }
            Reason::BadRequest => (StatusCode::BAD_REQUEST, grpc::INVALID_ARGUMENT),
            Reason::Misconfigured => (StatusCode::INTERNAL_SERVER_ERROR, grpc::INTERNAL),
            _ => (
                self.status.unwrap_or(StatusCode::TOO_MANY_REQUESTS),
                self.grpc_code.unwrap_or(grpc::RESOURCE_EXHAUSTED),
            ),
        }
    }
}

/// The wait in seconds, rounded up. It is at least 1, because some clients ignore a 0.
#[inline]
pub(crate) fn whole_seconds(wait: Span) -> u64 {
    wait.div_ceil(Span::SECOND).max(1)
}

/// Most waits are short, and their text needs no allocation.
fn seconds_header(wait: Span) -> HeaderValue {
    static SHORT: LazyLock<[String; 61]> =
        LazyLock::new(|| std::array::from_fn(|seconds| seconds.to_string()));
    let seconds = whole_seconds(wait);
    let short = usize::try_from(seconds).ok().and_then(|seconds| SHORT.get(seconds));
    short.map_or_else(|| seconds.into(), |text| HeaderValue::from_static(text))
}

/// What the client is told of the cause. A set-up mistake is for the log alone.
fn cause(rejection: &Rejection) -> &str {
    let detail = rejection.detail.as_deref().filter(|_| rejection.reason() == Reason::BadRequest);
    detail.unwrap_or(rejection.reason().text())
}

fn message(rejection: &Rejection) -> String {
    [cause(rejection), " (limit '", rejection.limit(), "')"].concat()
}

/// An RFC 9457 problem. Names and causes hold nothing that JSON would have escaped.
fn problem(rejection: &Rejection, status: StatusCode) -> Bytes {
    let kind = match rejection.reason() {
        Reason::BadRequest | Reason::Misconfigured => "about:blank",
        Reason::Unavailable | Reason::BreakerOpen => {
            "https://iana.org/assignments/http-problem-types#temporary-reduced-capacity"
        }
        _ => "https://iana.org/assignments/http-problem-types#quota-exceeded",
    };
    let title = status.canonical_reason().unwrap_or("Refused");
    #[rustfmt::skip]
    let parts = [
        r#"{"type":""#, kind,
        r#"","title":""#, title,
        r#"","status":"#, status.as_str(),
        r#","detail":""#, cause(rejection),
        r#"","violated-policies":[""#, rejection.limit(), r#""]}"#,
    ];
    // An exact capacity lets `Bytes` take the buffer without allocating again.
    let mut json = String::with_capacity(parts.iter().map(|part| part.len()).sum());
    parts.into_iter().for_each(|part| json.push_str(part));
    json.into()
}

#[cfg(feature = "axum")]
impl axum::response::IntoResponse for Rejection {
    fn into_response(self) -> axum::response::Response {
        Answers::default().answer(self, HeaderMap::new(), None).map(axum::body::Body::new)
    }
}

#[cfg(feature = "axum")]
impl From<Rejection> for axum::response::Response {
    fn from(rejection: Rejection) -> Self {
        axum::response::IntoResponse::into_response(rejection)
    }
}

#[cfg(feature = "tonic")]
impl From<Rejection> for tonic::Status {
    fn from(rejection: Rejection) -> Self {
        let (_, code) = Answers::default().codes(rejection.reason());
        let (message, wait) = (message(&rejection), rejection.retry_after);
        let details = wait.map(|wait| grpc::details(code, &message, wait)).unwrap_or_default();
        let headers = HeaderMap::from_iter([(grpc::PUSHBACK, grpc::pushback(wait))]);
        let metadata = tonic::metadata::MetadataMap::from_headers(headers);
        let mut status = Self::with_details_and_metadata(
            i32::from(code).into(),
            message,
            details.into(),
            metadata,
        );
        status.set_source(std::sync::Arc::new(rejection));
        status
    }
}

opaque_debug!(Answers);
