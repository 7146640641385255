// Command policies gives kube-network-policies' verdict on each packet in netfilter's queue 100.
// That project's own command runs only in a pod.
package main

import (
	"context"
	"log"
	"os"

	"k8s.io/client-go/informers"
	"k8s.io/client-go/kubernetes"
	"sigs.k8s.io/controller-runtime/pkg/client/config"
	"sigs.k8s.io/kube-network-policies/pkg/networkpolicy"
)

func main() {
	node, err := os.Hostname()
	if err != nil {
		log.Fatal(err)
	}
	client := kubernetes.NewForConfigOrDie(config.GetConfigOrDie())
	watches := informers.NewSharedInformerFactory(client, 0)
	core := watches.Core().V1()
	controller, err := networkpolicy.NewController(
		client, watches.Networking().V1().NetworkPolicies(), core.Namespaces(), core.Pods(), nil, nil, nil, nil,
		networkpolicy.Config{NodeName: node, QueueID: 100},
	)
	if err != nil {
		log.Fatal(err)
	}
	watches.Start(nil)
	log.Fatal(controller.Run(context.Background()))
}
