//! Reaching Redis: one server, a cluster, or the primary that Sentinel names.

use std::sync::LazyLock;
use std::time::Duration;

use redis::aio::MultiplexedConnection;
use redis::cluster::ClusterClient;
use redis::cluster_async::ClusterConnection;
use redis::io::tcp::TcpSettings;
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, ConnectionInfo, ErrorKind,
    IntoConnectionInfo, RedisResult, Script, ServerErrorKind, TlsCertificates,
};

use super::wire::SCRIPT;
use crate::error::{ConfigError, require};

/// How long each server is given. Requests stop waiting sooner, at the store's own time-out.
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

/// It is not `Debug`, as it holds passwords.
#[derive(Clone)]
pub(super) enum Target {
    Server(ConnectionInfo),
    Cluster(Vec<ConnectionInfo>),
    /// The primary's host stands for the name under which the sentinels know it.
    Sentinel {
        sentinels: Vec<ConnectionInfo>,
        primary: ConnectionInfo,
    },
}

#[derive(Clone)]
pub(super) enum Connection {
    Server(MultiplexedConnection),
    Cluster(ClusterConnection),
}

pub(super) fn parse_url(setting: &'static str, url: &str) -> Result<ConnectionInfo, ConfigError> {
    // The URL is left out of the message, as it may hold a password.
    let info = url.trim().into_connection_info().map_err(|_| {
        ConfigError::new(
            setting,
            "the Redis URL cannot be read; write it like \"redis://user:password@host:6379/0\" \
             or \"rediss://…\" for TLS, with the password percent-encoded",
        )
    })?;
    require(
        !matches!(info.addr(), ConnectionAddr::TcpTls { .. })
            || rustls::crypto::CryptoProvider::get_default().is_some(),
        setting,
        "TLS to Redis needs a rustls crypto provider; first call, for example, \
         rustls::crypto::aws_lc_rs::default_provider().install_default()",
    )?;
    Ok(info.set_tcp_settings(TcpSettings::default().set_nodelay(true)))
}

async fn connect_to(
    info: &ConnectionInfo,
    roots: Option<&TlsCertificates>,
) -> RedisResult<MultiplexedConnection> {
    let client = match roots.filter(|_| matches!(info.addr(), ConnectionAddr::TcpTls { .. })) {
        Some(roots) => Client::build_with_tls(info.clone(), roots.clone())?,
        None => Client::open(info.clone())?,
    };
    // Each call has a deadline of ours.
    let config = AsyncConnectionConfig::new()
        .set_connection_timeout(Some(CONNECT_TIMEOUT))
        .set_response_timeout(None);
    client.get_multiplexed_async_connection_with_config(&config).await
}

async fn find_primary(
    sentinel: &ConnectionInfo,
    primary: &ConnectionInfo,
    roots: Option<&TlsCertificates>,
) -> RedisResult<ConnectionInfo> {
    let mut address = primary.addr().clone();
    if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } =
        &mut address
    {
        let mut sentinel = connect_to(sentinel, roots).await?;
        sentinel.set_response_timeout(CONNECT_TIMEOUT);
        let mut command = redis::cmd("SENTINEL");
        (*host, *port) =
            command.arg("get-master-addr-by-name").arg(&*host).query_async(&mut sentinel).await?;
    }
    Ok(primary.clone().set_addr(address))
}

impl Target {
    pub(super) async fn connect(&self, roots: Option<&TlsCertificates>) -> RedisResult<Connection> {
        match self {
            Self::Server(info) => connect_to(info, roots).await.map(Connection::Server),
            Self::Sentinel { sentinels, primary } => {
                // In a random order, so that one that is out of date is not always believed.
                let (first, mut found) = (
                    fastrand::usize(..sentinels.len()),
                    Err((ErrorKind::Io, "no sentinel").into()),
                );
                for sentinel in sentinels[first..].iter().chain(&sentinels[..first]) {
                    found = find_primary(sentinel, primary, roots).await;
                    if found.is_ok() {
                        break;
                    }
                }
                connect_to(&found?, roots).await.map(Connection::Server)
            }
            Self::Cluster(nodes) => {
                // The default wait before a retry, as when a slot moves, is over a second.
                let mut client = ClusterClient::builder(nodes.clone())
                    .min_retry_wait(1)
                    .max_retry_wait(10)
                    .connection_timeout(CONNECT_TIMEOUT)
                    .tcp_settings(TcpSettings::default().set_nodelay(true));
                if let Some(roots) = roots {
                    client = client.certs(roots.clone());
                }
                client.build()?.get_async_connection().await.map(Connection::Cluster)
            }
        }
    }
}

impl Connection {
    pub(super) async fn run_script(
        &mut self,
        keys: &[String],
        input: &[u8],
    ) -> RedisResult<Vec<u8>> {
        static HASH: LazyLock<String> = LazyLock::new(|| Script::new(SCRIPT).get_hash().to_owned());
        let command = |name: &str, script: &str| {
            let mut command =
                Cmd::with_capacity(keys.len() + 4, input.len() + 64 * keys.len() + 64);
            command.arg(name).arg(script).arg(keys.len()).arg(keys).arg(input);
            command
        };
        match self.query(&command("EVALSHA", &HASH)).await {
            // `SCRIPT LOAD` would need every node of a cluster to be up. `EVAL` goes to the key's.
            Err(error) if error.kind() == ErrorKind::Server(ServerErrorKind::NoScript) => {
                self.query(&command("EVAL", SCRIPT)).await
            }
            result => result,
        }
    }

    async fn query(&mut self, command: &Cmd) -> RedisResult<Vec<u8>> {
        match self {
            Self::Server(connection) => command.query_async(connection).await,
            Self::Cluster(connection) => command.query_async(connection).await,
        }
    }
}
