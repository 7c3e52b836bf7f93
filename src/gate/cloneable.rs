//! An adapter for services that are not `Clone`.

use std::future::{Future, poll_fn};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use tokio::sync::Mutex;
use tower_service::Service;

/// Lets a service that is not `Clone` go behind a layer, with no task and its own error type.
///
/// It is always ready. Requests take turns, first in, first out, to wait for the inner service's
/// readiness and call it; their responses are then awaited side by side.
///
/// ```
/// # use tower::Layer;
/// # use tower_weir::*;
/// # let connection = ();
/// let limited = ConcurrencyLimitLayer::new(8).layer(Cloneable::new(connection));
/// ```
#[derive(Debug)]
pub struct Cloneable<S>(Arc<Mutex<S>>);

impl<S> Cloneable<S> {
    /// Wraps `service`.
    pub fn new(service: S) -> Self {
        Self(Arc::new(Mutex::new(service)))
    }
}

impl<S> Clone for Cloneable<S> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<S, Req> Service<Req> for Cloneable<S>
where
    S: Service<Req, Future: Send> + Send + 'static,
    Req: Send + 'static,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = Pin<Box<dyn Future<Output = Result<S::Response, S::Error>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Req) -> Self::Future {
        let service = self.0.clone();
        Box::pin(async move {
            let response = {
                let mut service = service.lock().await;
                poll_fn(|cx| service.poll_ready(cx)).await?;
                service.call(request)
            };
            response.await
        })
    }
}
