//! Numbers that name something. None of them is dense: never use one as an index.

use std::fmt;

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
