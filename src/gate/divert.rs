//! Calls a fallback service, for the layers that have one.

use std::future::poll_fn;
use std::pin::Pin;

use tower_service::Service;

pub(super) type Diverted<Res, Err> = Pin<Box<dyn Future<Output = Result<Res, Err>> + Send>>;

#[diagnostic::on_unimplemented(
    message = "this fallback cannot stand in for the inner service",
    note = "it must be `Clone + Send`, take the same request, return the same type of response, \
            and have an error that converts to the inner service's"
)]
pub trait Divert<Req, Res, Err> {
    fn divert(&self, request: Req) -> Diverted<Res, Err>;
}

/// The fallback of a layer that has none.
#[derive(Debug)]
pub enum NoFallback {}

impl<Req, Res, Err> Divert<Req, Res, Err> for NoFallback {
    fn divert(&self, _: Req) -> Diverted<Res, Err> {
        match *self {}
    }
}

#[derive(Clone, Debug)]
pub struct FallbackService<F>(pub(super) F);

impl<F, Req, Res, Err> Divert<Req, Res, Err> for FallbackService<F>
where
    F: Service<Req, Response = Res, Error: Into<Err>, Future: Send> + Clone + Send + 'static,
    Req: Send + 'static,
{
    fn divert(&self, request: Req) -> Diverted<Res, Err> {
        let mut service = self.0.clone();
        Box::pin(async move {
            poll_fn(|cx| service.poll_ready(cx)).await.map_err(Into::into)?;
            service.call(request).await.map_err(Into::into)
        })
    }
}
