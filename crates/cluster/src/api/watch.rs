//! Follows some objects through `kube`'s watcher, as types that hold only what cpuherd reads.

use std::borrow::Cow;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::{Duration, Instant};

use cpuherd_k8s::api::WatchUpdate;
use futures::StreamExt;
use http::Request;
use kube::client::Body;
use kube::core::{DynamicResourceScope, ObjectMeta};
use kube::runtime::watcher::{self, ListSemantic};
use kube::{Api, Client, Resource};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use tower::ServiceBuilder;

use super::Shared;
use super::backoff::Backoff;
use super::trouble::{Task, Trouble, status};

const PAGE: u32 = 100;
/// After this long without a failure, the backoff starts again.
const SOUND: Duration = Duration::from_mins(1);
/// The watcher opens a new watch at once when the server ends one.
const MOST_REQUESTS_A_SECOND: u64 = 3;

/// An object of the core API group.
pub trait Watchable: Clone + Debug + DeserializeOwned + Send + 'static {
    const KIND: &'static str;
    const PLURAL: &'static str;
    const TASK: Task;
    const LIST: ListSemantic;

    fn resource_version(&self) -> &str;
}

/// Runs for ever.
pub async fn follow<T: Watchable>(
    shared: &Arc<Shared>,
    selector: &str,
    mut apply: impl FnMut(WatchUpdate<T>),
) {
    let api = Api::<Watched<T>>::all(reporting_client(shared, T::TASK));
    let config = watcher::Config::default().fields(selector).page_size(PAGE).list_semantic(T::LIST);
    let (mut backoff, mut last_failure) = (Backoff::default(), Instant::now());
    loop {
        let mut events = watcher::watcher(api.clone(), config.clone()).boxed();
        let mut listed = Vec::new();
        while let Some(event) = events.next().await {
            match event {
                Ok(watcher::Event::Init) => listed.clear(),
                Ok(watcher::Event::InitApply(one)) => listed.push(one.object),
                Ok(watcher::Event::InitDone) => apply(WatchUpdate::Replace(listed.split_off(0))),
                Ok(watcher::Event::Apply(one)) => apply(WatchUpdate::Apply(one.object)),
                Ok(watcher::Event::Delete(one)) => apply(WatchUpdate::Delete(one.object)),
                Err(error) => {
                    let must_list = report(shared, T::TASK, error);
                    if std::mem::replace(&mut last_failure, Instant::now()).elapsed() > SOUND {
                        backoff = Backoff::default();
                    }
                    backoff.pause().await;
                    if must_list {
                        break;
                    }
                }
            }
        }
    }
}

/// Returns true if the watch cannot go on from its version.
fn report(shared: &Shared, task: Task, error: watcher::Error) -> bool {
    let error = match error {
        watcher::Error::WatchError(status) => kube::Error::Api(status),
        // Proxies break streams often. If the server is really away, the next request says so.
        watcher::Error::WatchFailed(kube::Error::ReadEvents(_)) => return false,
        watcher::Error::InitialListFailed(error)
        | watcher::Error::WatchStartFailed(error)
        | watcher::Error::WatchFailed(error) => error,
        error @ watcher::Error::NoResourceVersion => kube::Error::Service(error.into()),
    };
    if status(&error) != Some(410) {
        shared.report(task, Some(Trouble::of(task, &error)));
    }
    // The version is too old for the server (410), or too new for it (504).
    matches!(status(&error), Some(410 | 504)) || matches!(error, kube::Error::SerdeError(_))
}

/// The watcher is silent about a watch that has opened, which is what ends an outage.
fn reporting_client(shared: &Arc<Shared>, task: Task) -> Client {
    let shared = Arc::clone(shared);
    let send = move |request: Request<Body>| {
        let shared = Arc::clone(&shared);
        async move {
            let is_watch = request.uri().query().is_some_and(|it| it.contains("watch=true"));
            let response = shared.client.send(request).await?;
            if is_watch && response.status().is_success() {
                shared.report(task, None);
            }
            Ok::<_, kube::Error>(response)
        }
    };
    let limited = ServiceBuilder::new().rate_limit(MOST_REQUESTS_A_SECOND, Duration::from_secs(1));
    Client::new(limited.service_fn(send), "")
}

/// An object, with the one field of its metadata that the watcher reads.
#[derive(Clone, Debug)]
struct Watched<T> {
    metadata: ObjectMeta,
    object: T,
}

impl<'de, T: Watchable> Deserialize<'de> for Watched<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let object = T::deserialize(deserializer)?;
        let resource_version = Some(object.resource_version().to_owned());
        Ok(Self { metadata: ObjectMeta { resource_version, ..ObjectMeta::default() }, object })
    }
}

impl<T: Watchable> Resource for Watched<T> {
    type DynamicType = ();
    type Scope = DynamicResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        T::KIND.into()
    }

    fn group((): &()) -> Cow<'_, str> {
        "".into()
    }

    fn version((): &()) -> Cow<'_, str> {
        "v1".into()
    }

    fn plural((): &()) -> Cow<'_, str> {
        T::PLURAL.into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
