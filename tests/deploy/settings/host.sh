#!/bin/sh
# host.sh NUMBER GATEWAY IMAGES ASSETS: a Kubernetes host, to run under scripts/container-host.
set -eu
number=$1 gateway=$2 images=$3 assets=$4
settings=$(dirname "$0")

hostname "host-$number"
# The test's network is that of this shell's descriptor 0.
ip link add eth0 type veth peer name "host-$number" netns /proc/self/fd/0
nsenter --net=/proc/self/fd/0 ip link set "host-$number" master lab up
ip address add "$gateway$number/24" dev eth0
ip link set eth0 up
ip route add default via "$gateway"
echo 1 >/proc/sys/net/ipv4/ip_forward
echo "nameserver $gateway" >/run/resolv.conf

mkdir -p /run/cni/conf /var/lib/coppice
ln -s "$(dirname "$(command -v runc)")/cni" /run/cni/bin
cat >/run/cni/conf/pods.conf <<END
{"cniVersion": "1.0.0", "name": "pods", "type": "bridge", "isDefaultGateway": true,
 "ipam": {"type": "host-local", "subnet": "10.244.$number.0/24"}}
END
cp --archive "$assets" /var/lib/coppice

containerd --config "$settings/containerd.toml" &
until [ -S /run/containerd/containerd.sock ]; do sleep 0.1; done
ctr --namespace k8s.io images import "$images"
# The size of the connection table is the machine's, so it is left alone.
kube-proxy --kubeconfig "$KUBECONFIG" --cluster-cidr 10.244.0.0/16 --conntrack-max-per-core 0 &
exec kubelet --kubeconfig "$KUBECONFIG" --config "$settings/kubelet.yaml" --node-ip "$gateway$number"
