//! Where containers' devices are, from the kubelet's pod-resources API.

use std::path::{Path, PathBuf};
use std::time::Duration;

use cpuherd_k8s::PodResources;
use cpuherd_model::{NodeId, NodeSet, PodKey};
use http::uri::PathAndQuery;
use prost::Message;
use tonic::client::Grpc;
use tonic::transport::Endpoint;
use tonic::{Code, Request};
use tonic_prost::ProstCodec;
use tower::BoxError;

use crate::Network;
use crate::network::root_cause;

/// `Get` would be cheaper, but not every kubelet serves it.
const LIST: &str = "/v1.PodResourcesLister/List";
/// All of the kubelet's clients share a limit of 100 calls a second.
const NEXT_TURN: Duration = Duration::from_millis(10);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ListError {
    #[error("cannot list devices through the kubelet's socket {}: {cause}", socket.display())]
    Failed { socket: PathBuf, cause: String },
    #[error("the kubelet did not list its devices within {0:?}")]
    Late(Duration),
}

pub fn list(
    network: &Network,
    socket: &Path,
    timeout: Duration,
) -> Result<PodResources, ListError> {
    let answer = network.0.block_on(async { tokio::time::timeout(timeout, call(socket)).await });
    let failed = |error: BoxError| ListError::Failed {
        socket: socket.to_owned(),
        cause: root_cause(&*error),
    };
    let listing = answer.map_err(|_| ListError::Late(timeout))?.map_err(failed)?;
    let pod = |ListedPod { name, namespace, containers }| {
        let nodes = |one: ContainerResources| (one.name.clone(), one.device_nodes());
        (PodKey { namespace, name }, containers.into_iter().map(nodes).collect())
    };
    Ok(listing.pod_resources.into_iter().map(pod).collect())
}

async fn call(socket: &Path) -> Result<ListPodResourcesResponse, BoxError> {
    let endpoint = Endpoint::from_shared(format!("unix://{}", socket.display()))?;
    let mut client = Grpc::new(endpoint.connect().await?);
    loop {
        client.ready().await?;
        let path = PathAndQuery::from_static(LIST);
        match client.unary(Request::new(()), path, ProstCodec::default()).await {
            Ok(response) => return Ok(response.into_inner()),
            Err(status) if status.code() == Code::ResourceExhausted => {
                tokio::time::sleep(NEXT_TURN).await;
            }
            Err(status) => return Err(format!("{} ({:?})", status.message(), status.code()).into()),
        }
    }
}

impl ContainerResources {
    fn device_nodes(&self) -> NodeSet {
        (self.devices.iter())
            .filter_map(|devices| devices.topology.as_ref())
            .flat_map(|topology| &topology.nodes)
            // Some plugins pass on the kernel's -1, which means no node.
            .filter_map(|node| Some(NodeId(u16::try_from(node.id).ok()?.into())))
            .collect()
    }
}

#[derive(Message)]
struct ListPodResourcesResponse {
    #[prost(message, repeated, tag = "1")]
    pod_resources: Vec<ListedPod>,
}

#[derive(Message)]
struct ListedPod {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    namespace: String,
    #[prost(message, repeated, tag = "3")]
    containers: Vec<ContainerResources>,
}

#[derive(Message)]
struct ContainerResources {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(message, repeated, tag = "2")]
    devices: Vec<ContainerDevices>,
}

#[derive(Message)]
struct ContainerDevices {
    #[prost(message, optional, tag = "3")]
    topology: Option<TopologyInfo>,
}

#[derive(Message)]
struct TopologyInfo {
    #[prost(message, repeated, tag = "1")]
    nodes: Vec<NumaNode>,
}

#[derive(Message)]
struct NumaNode {
    #[prost(int64, tag = "1")]
    id: i64,
}
