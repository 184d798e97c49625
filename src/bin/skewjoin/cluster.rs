//! `skewjoin worker`, and `--workers`.

use std::net::SocketAddr;
use std::process::ExitCode;

use datafusion::common::{Result, exec_datafusion_err};
use datafusion::execution::SessionStateBuilder;
use datafusion_distributed::{
    DistributedExt, SessionStateBuilderExt, Worker, WorkerQueryContext, WorkerResolver,
};
use datafusion_skewjoin::SkewJoinClusterExt;
use tonic::transport::Server;
use tonic::transport::server::TcpIncoming;
use url::Url;

use crate::args::Session;
use crate::engine::{Engine, Flavor};

/// The header with which a coordinator asks the workers to leave its joins to stock DataFusion.
const STOCK: &str = "x-skewjoin-stock";

struct Fixed(Vec<Url>);

impl WorkerResolver for Fixed {
    fn get_urls(&self) -> Result<Vec<Url>> {
        Ok(self.0.clone())
    }
}

pub fn coordinate(
    builder: SessionStateBuilder,
    workers: &[Url],
    flavor: Flavor,
) -> Result<SessionStateBuilder> {
    if let Some(url) = workers.iter().find(|url| url.scheme() != "http") {
        return Err(exec_datafusion_err!("--workers {url}: expected a URL such as http://127.0.0.1:7077"));
    }
    let resolver = Fixed(workers.to_vec());
    Ok(match flavor {
        _ if workers.is_empty() => builder,
        Flavor::SkewJoin => builder.with_skew_join_coordinator(resolver),
        Flavor::Stock => {
            let mut headers = tonic::codegen::http::HeaderMap::new();
            headers.insert(STOCK, 1.into());
            builder
                .with_distributed_worker_resolver(resolver)
                .with_distributed_planner()
                .with_distributed_passthrough_headers(headers)?
        }
    })
}

pub async fn serve(session: &Session, address: SocketAddr) -> Result<ExitCode> {
    // The memory limit applies, and `--data` connects the object store that tasks will read.
    let runtime = Engine::open(session, Flavor::Stock).await?.ctx.runtime_env();
    let build = |query: WorkerQueryContext| async move {
        Ok(if query.headers.contains_key(STOCK) {
            query.builder.build()
        } else {
            query.builder.with_skew_join_worker().build()
        })
    };
    let worker = Worker::from_session_builder(build).with_runtime_env(runtime);
    let incoming = TcpIncoming::bind(address)
        .map_err(|error| exec_datafusion_err!("can't listen on {address}: {error}"))?;
    if !address.ip().is_loopback() {
        eprintln!(
            "WARN: the protocol has no authentication: anyone who can reach {address} can read this machine's files"
        );
    }
    println!("listening on http://{}", incoming.local_addr()?);
    let served = Server::builder()
        .add_service(worker.into_worker_server())
        .serve_with_incoming(incoming.with_nodelay(Some(true)))
        .await;
    served.map(|()| ExitCode::SUCCESS).map_err(|error| exec_datafusion_err!("the worker stopped: {error}"))
}
