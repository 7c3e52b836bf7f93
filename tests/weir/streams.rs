//! Permits over real sockets: bodies, gRPC streams, WebSockets, and clients that hang up.

use std::net::SocketAddr;

use axum::body::Body;
use axum::extract::WebSocketUpgrade;
use axum::routing::get as route;
use axum::{Extension, Router};
use bytes::Bytes;
use futures_util::future::join_all;
use http_body_util::channel::{Channel, Sender};
use tokio::sync::mpsc;
use tonic_health::pb::HealthCheckRequest;
use tonic_health::pb::health_client::HealthClient;
use tower_weir::*;

use crate::sockets::*;
use crate::support::*;

/// `/stream` hands the test the sending half of its body, and `/hang` never answers.
async fn streaming(
    layer: &ConcurrencyLimitLayer,
) -> (SocketAddr, mpsc::UnboundedReceiver<Sender<Bytes, BoxError>>) {
    let (senders, received) = mpsc::unbounded_channel();
    let stream = async move || {
        let (sender, body) = Channel::new(1);
        senders.send(sender).unwrap();
        Body::new(body)
    };
    let app = handlers()
        .route("/stream", route(stream))
        .route("/hang", route(std::future::pending::<()>));
    (serve(app.layer(layer.clone())).await, received)
}

async fn in_flight_becomes(layer: &ConcurrencyLimitLayer, count: u32) {
    eventually("the count in flight", async || layer.limiter().in_flight() == count).await;
}

#[tokio::test]
async fn a_permit_lasts_until_the_body_ends_fails_or_is_dropped() {
    let layer = ConcurrencyLimitLayer::new(1);
    let (address, mut senders) = streaming(&layer).await;
    for client in [client(), http2_client()] {
        for ending in ["ends", "fails", "is dropped"] {
            let response = client.request(at(address, "/stream")).await.unwrap();
            let sender = senders.recv().await.unwrap();
            assert_eq!(fetch(address, "/").await.status(), 429);
            match ending {
                "ends" => drop(sender),
                "fails" => sender.abort("broken".into()),
                _ => drop(response),
            }
            in_flight_becomes(&layer, 0).await;
            assert_eq!(text(fetch(address, "/").await).await, "ok", "{ending}");
        }
    }
}

#[tokio::test]
async fn releasing_at_the_head_leaves_streams_uncounted() {
    let (address, _senders) =
        streaming(&ConcurrencyLimitLayer::builder(1).release_at_head().build().unwrap()).await;
    let _open = fetch(address, "/stream").await;
    assert_eq!(fetch(address, "/").await.status(), 200);
}

#[tokio::test]
async fn clients_that_hang_up_free_their_permit_and_their_place() {
    let layer = ConcurrencyLimitLayer::builder(1).queue(5, secs(60)).build().unwrap();
    let (address, _senders) = streaming(&layer).await;
    for client in [client(), http2_client()] {
        let calls = [(); 3].map(|()| tokio::spawn(client.request(at(address, "/hang"))));
        eventually("two wait", async || layer.limiter().waiting() == 2).await;
        calls.iter().for_each(|call| call.abort());
        in_flight_becomes(&layer, 0).await;
        assert_eq!(layer.limiter().waiting(), 0);
    }
}

#[tokio::test]
async fn one_layer_value_is_one_set_of_permits_however_axum_applies_it() {
    let open = || {
        route(
            async || Body::from_stream(futures_util::stream::pending::<Result<Bytes, BoxError>>()),
        )
    };
    let (five, shared) = (|| ConcurrencyLimitLayer::new(5), ConcurrencyLimitLayer::new(5));
    let routes = || Router::new().route("/0", open()).route("/1", open());
    let method_routers =
        Router::new().route("/0", open().layer(shared.clone())).route("/1", open().layer(shared));
    for app in [routes().layer(five()), routes().route_layer(five()), method_routers] {
        let address = serve(app).await;
        let responses =
            join_all((0..20).map(async |n| fetch(address, &format!("/{}", n % 2)).await)).await;
        assert_eq!(responses.iter().filter(|response| response.status() == 200).count(), 5);
    }
}

#[cfg(feature = "all")]
#[tokio::test]
async fn a_grpc_stream_holds_its_permit() {
    let layer = ConcurrencyLimitLayer::keyed(Key::peer_ip(), 1);
    let channel = serve_grpc!(layer.clone());
    check_health(&channel, "").await.unwrap();
    let watch =
        HealthClient::new(channel.clone()).watch(HealthCheckRequest::default()).await.unwrap();
    assert_eq!(
        check_health(&channel, "").await.unwrap_err().code(),
        tonic::Code::ResourceExhausted
    );
    drop(watch);
    in_flight_becomes(&layer, 0).await;
    check_health(&channel, "").await.unwrap();
}

#[tokio::test]
async fn a_websocket_can_take_its_permit_along() {
    let keeps = async |upgrade: WebSocketUpgrade, Extension(permit): Extension<UpgradePermit>| {
        upgrade.on_upgrade(async |mut socket| {
            let _permit = permit;
            while let Some(Ok(_)) = socket.recv().await {}
        })
    };
    let leaves = async |upgrade: WebSocketUpgrade| {
        upgrade.on_upgrade(async |mut socket| _ = socket.recv().await)
    };
    let layer = ConcurrencyLimitLayer::new(1);
    let address = serve(
        handlers()
            .route("/keeps", route(keeps))
            .route("/leaves", route(leaves))
            .layer(layer.clone()),
    )
    .await;
    let connect = async |path| {
        tokio_tungstenite::connect_async(format!("ws://{address}{path}")).await.unwrap()
    };

    let _uncounted = connect("/leaves").await;
    let counted = connect("/keeps").await;
    assert_eq!(fetch(address, "/").await.status(), 429);
    drop(counted);
    in_flight_becomes(&layer, 0).await;
}
