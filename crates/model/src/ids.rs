//! Numbers and strings that name something. No number is dense: never use one as an index.

use std::fmt;
use std::ops::Deref;

use serde::{Deserialize, Serialize};

macro_rules! id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub u32);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

macro_rules! text_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub String);

        impl<T: Into<String>> From<T> for $name {
            fn from(text: T) -> Self {
                Self(text.into())
            }
        }

        impl Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

text_id!(
    /// A pod, as the runtime knows it. A static pod's differs from that of its mirror.
    PodUid
);
text_id!(
    /// One run of a container. It is also in the name of the container's cgroup.
    ContainerId
);
text_id!(
    /// A pod's sandbox. A pod has several if the first had to be replaced.
    SandboxId
);

id!(
    /// A hardware thread, as the kernel numbers it.
    CpuId
);
id!(
    /// A core within its socket: only the pair `(socket, core)` names one.
    CoreId
);
id!(
    /// A physical package.
    SocketId
);
id!(
    /// A level 3 cache.
    L3Id
);
id!(
    /// A NUMA node.
    NodeId
);
id!(
    /// A kind of core on a hybrid machine, ranked by speed: 0 is the fastest.
    CoreType
);
id!(
    /// A process.
    Pid
);
