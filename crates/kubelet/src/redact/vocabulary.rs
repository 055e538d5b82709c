//! The words of the kubelet's messages, settings and usual paths, in lower case.
//!
//! Leave out words that introduce a secret or a container's output, such as `key` or `probe`: a
//! number is kept when it follows a word of this list.

pub const VOCABULARY: &str = "
    a able about absent accept across additional address admission admit affinity after agent
    alias align alignment all allocatable allocate allocated allocation allow allowable allowed
    alpha already also always amount an anchor and anonymous any api application apply are arg
    argument array as assignment assignments at atoi attribute authentication authorization
    authorized available back backoff bad be because been before beginning best beta between bin
    binary block bool both buffer burst burstable busy but by bytes ca cache caller can cannot
    capacity cbc cells cert cfs cgroup cgroupfs cgroups chacha20 change character check checkpoint
    checksum claim client closest closing cluster code com command compatible compressible conf
    config configs configuration configured connect connection contain contained container
    containerd containers context continue controller controllers convert core cores corrupt
    corrupted could cpu cpuacct cpuherd cpus cpuset create crt cri crio current d data deadline
    decode default delete denied desc detect determine determined device devices dial did different
    differs directory disabled distribute dns docker document does doesn domain drain driver
    dynamic ecdhe ecdsa effort empty enable enabled end endpoint enforce enforcement enforcements
    enough enter entry eof ephemeral equal err error etc event eviction exceeded exclusive
    exist exists exit exited expected expression fail failed failure falling false fatal feature
    field file files find flag flow flush for format found free frequency from fs full gate gates
    gcm get go grace group guaranteed hairpin handle hard hardware has have hidden home host
    hugepages hugetlb hyperkube id ids image imagefs implemented in included incompatible
    indentation infeasible info init initial initialization initialize inodes input integer
    internal into invalid io is issue it its json k3s k8s kernel kind kube kubeadm kubelet kubelite
    kubenswrapper kubepods kubernetes less level lib limit limited limits list load local locality
    locked log logging logs looking loop machine machines main manager manifests many map mapping
    match max maximum may maybe mem memory merge message meta microk8s migrating minimum
    misconfiguration missing mode more mount mounted msg multiple must name namespaces negative new
    nil no node nodefs nodes none not nri null numa number object of off on one online only opt
    open operation option options or order out overlaps panic parse parsing path paths pcpus pem
    per percentage period permission permitted physical pid pids pki please plugin plugins pod
    podruntime pods policy poly1305 positive prefer present process promiscuous protobuf provided
    qos quantities quantity quota range rancher read real reason received references refused
    regular reject rejected remove request requested requests required reservation reserve reserved
    resize resolv resolve resource resources restart restarting restore restricted rke2 root rpc
    rsa run running runtime rwm s same satisfy scalar scope sequence server service set setting
    settings setup sha256 sha384 should si signal simple single size slice smt snap sock socket
    sockets soft some space specified srv start started starting state states static status stopped
    storage strategy strconv stream strict strictly string struct subset subsystem subtree such
    supported swap syntax sys system systemd t tab tabs text than that the this threshold time
    timeout tls to together too top topology total transport true ts ttl type unable unauthorized
    unavailable uncorecache unexpected unimplemented unit unix unknown unmarshal unrecognized
    unsupported up update use used usr v v1beta1 valid validate value var verbosity version veth
    via vnd volume volumes warning was watch webhook weight when where which while whole with
    without write x509 yaml yes
    jan feb mar apr jun jul aug sep oct nov dec
";
