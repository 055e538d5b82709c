//! Where a container's devices are, from the kubelet's pod-resources API.

use std::path::{Path, PathBuf};
use std::time::Duration;

use cpuherd_model::{NodeId, NodeSet, PodKey};
use prost::Message;
use prost::bytes::Bytes;

/// `Get` would be cheaper, but not every kubelet serves it.
const LIST: &str = "http://localhost/v1.PodResourcesLister/List";
/// A gRPC message starts with a flag for compression and a length. These say: no, and none.
const EMPTY_MESSAGE: [u8; 5] = [0; 5];
const LARGEST_REPLY: usize = 4 << 20;
/// gRPC's status for a call over the kubelet's limit, which all its clients share: 100 a second.
const RESOURCE_EXHAUSTED: &str = "8";
const NEXT_TURN: Duration = Duration::from_millis(10);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("cannot list devices through the kubelet's socket {}: {cause}", socket.display())]
    Failed { socket: PathBuf, cause: String },
    #[error("the kubelet did not list its devices within {0:?}")]
    Late(Duration),
    /// It lists sidecars, but no other init containers.
    #[error("the kubelet does not list the container's devices")]
    NotListed,
}

/// The devices that device plugins gave to the node's containers. The kubelet knows them from a
/// pod's admission, before its containers are created.
#[derive(Debug)]
pub struct Listing(ListPodResourcesResponse);

pub fn list(socket: &Path, timeout: Duration) -> Result<Listing, Error> {
    let failed = |cause: String| Error::Failed { socket: socket.to_owned(), cause };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    runtime
        .map_err(|error| failed(error.to_string()))?
        .block_on(async { tokio::time::timeout(timeout, call_in_turn(socket)).await })
        .map_err(|_| Error::Late(timeout))?
        .map(Listing)
        .map_err(|error| failed(error.to_string()))
}

impl Listing {
    /// The NUMA nodes of a container's devices: none if it has none, or their plugins do not say.
    pub fn nodes(&self, pod: &PodKey, container: &str) -> Result<NodeSet, Error> {
        let container = (self.0.pod_resources.iter())
            .filter(|listed| listed.name == pod.name && listed.namespace == pod.namespace)
            .flat_map(|listed| &listed.containers)
            .find(|listed| listed.name == container)
            .ok_or(Error::NotListed)?;
        Ok((container.devices.iter())
            .filter_map(|devices| devices.topology.as_ref())
            .flat_map(|topology| &topology.nodes)
            // Some plugins pass on the kernel's -1, which means no node.
            .filter_map(|node| Some(NodeId(u16::try_from(node.id).ok()?.into())))
            .collect())
    }
}

type Answer = Result<ListPodResourcesResponse, Box<dyn std::error::Error>>;

#[derive(Debug, thiserror::Error)]
#[error("{message} (status {code})")]
struct Refusal {
    code: String,
    message: String,
}

async fn call_in_turn(socket: &Path) -> Answer {
    loop {
        let answer = call(socket).await;
        let refusal = answer.as_ref().err().and_then(|error| error.downcast_ref::<Refusal>());
        if refusal.is_none_or(|refusal| refusal.code != RESOURCE_EXHAUSTED) {
            return answer;
        }
        tokio::time::sleep(NEXT_TURN).await;
    }
}

async fn call(socket: &Path) -> Answer {
    let stream = tokio::net::UnixStream::connect(socket).await?;
    let (client, connection) = h2::client::handshake(stream).await?;
    tokio::spawn(connection);
    let request = http::Request::post(LIST)
        .header("content-type", "application/grpc")
        .header("te", "trailers")
        .body(())?;
    let (response, mut sender) = client.ready().await?.send_request(request, false)?;
    // If the kubelet has already refused, its response says why.
    sender.send_data(Bytes::from_static(&EMPTY_MESSAGE), true).ok();

    let (head, mut body) = response.await?.into_parts();
    succeeded(&head.headers)?;
    let mut reply = Vec::new();
    while let Some(piece) = body.data().await.transpose()? {
        if reply.len() + piece.len() > LARGEST_REPLY {
            return Err("the reply is over the limit of 4 MiB".into());
        }
        reply.extend_from_slice(&piece);
        body.flow_control().release_capacity(piece.len())?;
    }
    succeeded(&body.trailers().await?.ok_or("the reply has no gRPC status")?)?;
    match reply.split_first_chunk() {
        Some((&[0, a, b, c, d], message))
            if u32::from_be_bytes([a, b, c, d]) as usize == message.len() =>
        {
            Ok(ListPodResourcesResponse::decode(message)?)
        }
        _ => Err("the reply is not one whole gRPC message".into()),
    }
}

/// The status comes after the body, or in the first headers if there is to be no body.
fn succeeded(headers: &http::HeaderMap) -> Result<(), Refusal> {
    let text = |name| headers.get(name).and_then(|value| value.to_str().ok());
    match text("grpc-status") {
        None | Some("0") => Ok(()),
        Some(code) => {
            let message = text("grpc-message").unwrap_or("refused").to_owned();
            Err(Refusal { code: code.to_owned(), message })
        }
    }
}

#[derive(Message)]
struct ListPodResourcesResponse {
    #[prost(message, repeated, tag = "1")]
    pod_resources: Vec<PodResources>,
}

#[derive(Message)]
struct PodResources {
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
