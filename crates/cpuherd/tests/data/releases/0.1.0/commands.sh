# Only parsed. First those that this release leaves in units and manifests.
cpuherd daemon
cpuherd reload
cpuherd daemon --nri --root=/host --config=/etc/cpuherd/config.yaml --listen=0.0.0.0:9773
cpuherd repair --before-start --yes --allow-moves
cpuherd pin --watch --config=/etc/cpuherd/config.yaml --state-dir=/run/cpuherd
cpuherd pin --unit=db@main.service --cpus=2 --cpuset=4-7 --core-type=0 --isolate=full --near=eth0 --near=nvme0n1
# Then each form of value, and flags that go together.
cpuherd run true
cpuherd run --name db --cpus 2 --memory 4Gi --cpuset 2-3,8 --hugepages 2Mi=1Gi --hugepages 1Gi=2Gi --near 0000:3b:00.0 --core-type 1 --isolate host --user db:db -d -q --force -- server --cpus x
cpuherd run --cpus 0.5 --memory 500M --isolate workloads --best-effort --dry-run
cpuherd run --cpus 1500m -o json --cgroup-root /node.slice -- true
cpuherd run -f - -- true
cpuherd pin --unit db --cpuset 4-7 --persist --dry-run
cpuherd unpin --unit db
cpuherd status -w --interval 1.5m --count 3
cpuherd audit db shop/api --duration 500ms --all
cpuherd audit --cpus 4-7 --cgroup /system.slice/a.service --duration 30
cpuherd audit --jitter --cpus 6 --even-if-held --duration 1h
cpuherd resize db -c main --cpus 4 --memory 8Gi --dry-run
cpuherd stop db web --grace 0
cpuherd stop --all --grace 100000
cpuherd reset --yes
cpuherd daemon --nri --nri-socket /run/nri.sock --node-name a --kubeconfig k --listen :9773
cpuherd daemon --listen '[::1]:9773'
cpuherd -o json plan --placement kubelet --kubelet-version 1.31 --node a - b.yaml
cpuherd doctor --log a --log - --kubelet-version v1.34.3 --proposed new.yaml
cpuherd repair --yes --restart --keep-cpusets --kubelet-version 1.35
cpuherd repair --undo --yes --restart
cpuherd config --all a.json b.json
cpuherd snapshot
