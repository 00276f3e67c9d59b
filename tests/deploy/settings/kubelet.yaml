apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
# Only the test can reach it.
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
volumePluginDir: /var/lib/kubelet/volume-plugins
resolvConf: /run/resolv.conf
failSwapOn: false
# An image that is removed cannot be pulled again.
imageGCHighThresholdPercent: 100
evictionHard: {nodefs.available: 100Mi}
