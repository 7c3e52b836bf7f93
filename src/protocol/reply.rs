//! Reading an outcome from a response or an error.

use std::error::Error;

use http::{Extensions, HeaderMap, Response, StatusCode};
use http_body::Body;

use super::grpc;
use crate::observe::Outcome;
use crate::rejection::{Origin, Rejection};

/// The outcome of a request that a layer refused, if that is what `rejection` stands for.
#[inline]
fn refused(rejection: Option<&Rejection>) -> Option<Outcome> {
    rejection.filter(|rejection| rejection.origin == Origin::Layer).map(outcome_of_refusal)
}

pub(crate) fn outcome_of_refusal(rejection: &Rejection) -> Outcome {
    Outcome::Refused { by_key: rejection.tag.keyed || !rejection.reason().is_limiting() }
}

pub(crate) fn outcome_of_error(error: &(dyn Error + 'static)) -> Outcome {
    refused(error.downcast_ref()).unwrap_or(Outcome::Error)
}

/// A response whose head has come. Its outcome is worked out only if asked for.
#[derive(Debug)]
pub struct Reply<'a> {
    pub(crate) status: StatusCode,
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
    pub(crate) fn refusal(&self) -> Option<Outcome> {
        refused(self.extensions.get())
    }

    /// Also a handler's own refusal, which earns no refund but says nothing of load either.
    pub(crate) fn any_refusal(&self) -> Option<Outcome> {
        #[cfg(feature = "tonic")]
        if let Some(status) = self.extensions.get::<tonic::Status>() {
            return Rejection::find(status).map(outcome_of_refusal);
        }
        self.extensions.get().map(outcome_of_refusal)
    }

    /// `None` for a gRPC call whose status is to come in the trailers.
    pub(crate) fn outcome(&self) -> Option<Outcome> {
        if let Some(refused) = self.refusal() {
            Some(refused)
        } else if self.status == StatusCode::OK && grpc::content_type(self.headers).is_some() {
            grpc::status(self.headers).map(Outcome::Grpc)
        } else {
            Some(Outcome::Http(self.status))
        }
    }
}
