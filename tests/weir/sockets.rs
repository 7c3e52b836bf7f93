//! Real servers and clients on loopback.

use std::convert::Infallible;
use std::net::SocketAddr;

use axum::Router;
use axum::body::Body;
use http::{Request, Response};
use hyper::body::Incoming;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use tokio::net::TcpListener;
use tonic::transport::Channel;
use tonic::transport::server::TcpIncoming;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tower::{Service, ServiceExt};
use tower_weir::BoxError;

use crate::support::get;

pub(crate) async fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

pub(crate) async fn serve(app: Router) -> SocketAddr {
    let (listener, address) = listen().await;
    let app = app.into_make_service_with_connect_info::<SocketAddr>();
    tokio::spawn(async { axum::serve(listener, app).await });
    address
}

/// Serves with hyper alone, recording the peer as a plain `SocketAddr`.
pub(crate) async fn serve_hyper<S, B>(service: S) -> SocketAddr
where
    S: Service<Request<Incoming>, Response = Response<B>, Future: Send> + Clone + Send + 'static,
    S::Error: Into<BoxError>,
    B: http_body::Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
{
    let (listener, address) = listen().await;
    tokio::spawn(async move {
        while let Ok((stream, peer)) = listener.accept().await {
            let service = service.clone().map_request(move |mut request: Request<Incoming>| {
                request.extensions_mut().insert(peer);
                request
            });
            let server = hyper::server::conn::http1::Builder::new();
            tokio::spawn(
                server.serve_connection(TokioIo::new(stream), TowerToHyperService::new(service)),
            );
        }
    });
    address
}

pub(crate) fn client() -> Client<HttpConnector, Body> {
    Client::builder(TokioExecutor::new()).build_http()
}

pub(crate) fn http2_client() -> Client<HttpConnector, Body> {
    Client::builder(TokioExecutor::new()).http2_only(true).build_http()
}

pub(crate) fn at(address: SocketAddr, path: &str) -> Request<Body> {
    get(&format!("http://{address}{path}"))
}

/// Over a connection of its own.
pub(crate) async fn fetch(address: SocketAddr, path: &str) -> Response<Incoming> {
    client().request(at(address, path)).await.unwrap()
}

pub(crate) async fn hello<B>(
    _: Request<B>,
) -> Result<Response<http_body_util::Full<bytes::Bytes>>, Infallible> {
    Ok(Response::new("hello".into()))
}

/// Serves tonic's health service behind `$layer`, and gives a channel to it.
macro_rules! serve_grpc {
    ($layer:expr) => {
        $crate::sockets::serve_grpc!($layer, |health| health)
    };
    ($layer:expr, $wrap:expr) => {{
        let (incoming, channel) = $crate::sockets::grpc_endpoints().await;
        let (reporter, health) = tonic_health::server::health_reporter();
        let server = tonic::transport::Server::builder().layer($layer).add_service($wrap(health));
        tokio::spawn(async move {
            let _reporter = reporter;
            server.serve_with_incoming(incoming).await
        });
        channel
    }};
}
pub(crate) use serve_grpc;

pub(crate) async fn grpc_endpoints() -> (TcpIncoming, Channel) {
    let (listener, address) = listen().await;
    let channel = Channel::from_shared(format!("http://{address}")).unwrap().connect_lazy();
    (TcpIncoming::from(listener).with_nodelay(Some(true)), channel)
}

pub(crate) async fn check_health(channel: &Channel, service: &str) -> Result<(), tonic::Status> {
    let request = HealthCheckRequest { service: service.into() };
    HealthClient::new(channel.clone()).check(request).await.map(drop)
}
