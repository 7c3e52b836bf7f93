//! The one service: a gate in front of an inner service.

use std::task::{Context, Poll};

use tower_service::Service;

use super::future::{ResponseFuture, refuse};
use super::gate::{Entry, Gate, Glance, Look, enter};
use super::transport::Transport;

/// The service that the layer `L` makes of `S`.
///
/// It decides in `call`, where the key is known; `poll_ready` only forwards. `S` must be `Clone`,
/// as a request may have to wait: wrap one that is not in [`Cloneable`](crate::Cloneable).
#[derive(Clone, Debug)]
pub struct Gated<S, L> {
    inner: S,
    gate: L,
}

impl<S, L> Gated<S, L> {
    pub(crate) fn new(inner: S, gate: L) -> Self {
        Self { inner, gate }
    }

    /// The inner service.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }

    /// The inner service.
    pub fn get_mut(&mut self) -> &mut S {
        &mut self.inner
    }

    /// The inner service.
    pub fn into_inner(self) -> S {
        self.inner
    }
}

impl<S, L, Req> Service<Req> for Gated<S, L>
where
    S: Service<Req> + Clone,
    L: Gate,
    L::Transport: Transport<Req, S::Response, S::Error, Head = L::Head>,
{
    type Response = <L::Transport as Transport<Req, S::Response, S::Error>>::Response;
    type Error = <L::Transport as Transport<Req, S::Response, S::Error>>::Error;
    type Future = ResponseFuture<S, L, Req>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.inner.poll_ready(cx).map_err(L::Transport::error)
    }

    #[inline(always)]
    fn call(&mut self, mut request: Req) -> Self::Future {
        let common = self.gate.common();
        let look = if common.may_shed() {
            Look::InFull
        } else {
            self.gate.look(L::Transport::outline(&request))
        };
        let key = match look {
            Look::Key(key) => Some(key),
            Look::Closer => {
                let (head, rest) = L::Transport::split(request);
                let key = self.gate.look_closer(&head);
                request = L::Transport::join(head, rest);
                key
            }
            Look::InFull => None,
        };
        let Some(key) = key else {
            return self.call_in_full(request, None);
        };
        match self.gate.wave_through(key) {
            Ok(pass) => {
                common.admitted();
                ResponseFuture::waved(self.inner.call(request), pass)
            }
            Err(glance) => self.call_in_full(request, glance),
        }
    }
}

impl<S: Clone, L: Gate> Gated<S, L> {
    #[inline(never)]
    fn call_in_full<Req>(
        &mut self,
        request: Req,
        glance: Option<Glance>,
    ) -> ResponseFuture<S, L, Req>
    where
        S: Service<Req>,
        L::Transport: Transport<Req, S::Response, S::Error, Head = L::Head>,
    {
        let (mut head, rest) = L::Transport::split(request);
        // The ready instance may hold capacity, which a request that is not served now must let
        // go. Its clone is not ready.
        let ticket = match enter(&self.gate, &mut head, glance) {
            Entry::Now(ticket) => Some(ticket),
            Entry::Refused(refusal) => match refuse::<S, L, Req>(&self.gate, refusal, &mut head) {
                Some(output) => {
                    self.inner = self.inner.clone();
                    return ResponseFuture::done(output);
                }
                None => None,
            },
            Entry::Later(wait) => {
                self.inner = self.inner.clone();
                return ResponseFuture::waiting(self.inner.clone(), &self.gate, wait, head, rest);
            }
        };
        ResponseFuture::called(self.inner.call(L::Transport::join(head, rest)), ticket)
    }
}

#[cfg(feature = "tonic")]
impl<S: tonic::server::NamedService, L> tonic::server::NamedService for Gated<S, L> {
    const NAME: &'static str = S::NAME;
}
