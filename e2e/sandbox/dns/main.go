// Command dns answers the sandbox's pods' questions for NAME.NAMESPACE.svc.cluster.local
// with the addresses of that Service's ready endpoints, as there is no kube-proxy.
package main

import (
	"context"
	"log"
	"net"
	"net/netip"
	"os"
	"strings"
	"time"

	"golang.org/x/net/dns/dnsmessage"
	discoveryv1 "k8s.io/api/discovery/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	discoveryclient "k8s.io/client-go/kubernetes/typed/discovery/v1"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/utils/ptr"

	"github.com/gpuslice/gpuslice/e2e/internal/isolate"
)

func main() { log.Fatal(serve()) }

func serve() error {
	config, err := clientcmd.BuildConfigFromFlags("", os.Getenv("KUBECONFIG"))
	if err != nil {
		return err
	}
	config.QPS, config.Timeout = -1, 3*time.Second
	discovery, err := discoveryclient.NewForConfig(config)
	if err != nil {
		return err
	}
	socket, err := net.ListenPacket("udp", net.JoinHostPort(isolate.DNSIP, "53"))
	if err != nil {
		return err
	}
	packet := make([]byte, 1500)
	for {
		n, asker, err := socket.ReadFrom(packet)
		if err != nil {
			return err
		}
		var query dnsmessage.Message
		if query.Unpack(packet[:n]) != nil || len(query.Questions) != 1 {
			continue
		}
		addresses, err := resolve(discovery, query.Questions[0].Name.String())
		if err != nil {
			log.Print(err)
			continue // The asker tries again.
		}
		reply := answer(query, addresses)
		if packed, err := reply.Pack(); err == nil {
			_, _ = socket.WriteTo(packed, asker)
		}
	}
}

func resolve(discovery discoveryclient.EndpointSlicesGetter, name string) ([]netip.Addr, error) {
	service, ours := strings.CutSuffix(strings.ToLower(name), ".svc.cluster.local.")
	parts := strings.Split(service, ".")
	if !ours || len(parts) != 2 {
		return nil, nil
	}
	list, err := discovery.EndpointSlices(parts[1]).List(context.Background(), metav1.ListOptions{
		LabelSelector: discoveryv1.LabelServiceName + "=" + parts[0],
	})
	if err != nil {
		return nil, err
	}
	var addresses []netip.Addr
	for _, slice := range list.Items {
		for _, endpoint := range slice.Endpoints {
			address, err := netip.ParseAddr(endpoint.Addresses[0])
			if err == nil && address.Is4() && ptr.Deref(endpoint.Conditions.Ready, true) {
				addresses = append(addresses, address)
			}
		}
	}
	return addresses, nil
}

func answer(query dnsmessage.Message, addresses []netip.Addr) dnsmessage.Message {
	reply := dnsmessage.Message{
		Header:    dnsmessage.Header{ID: query.ID, Response: true, Authoritative: true, RecursionAvailable: true},
		Questions: query.Questions,
	}
	if len(addresses) == 0 {
		reply.RCode = dnsmessage.RCodeNameError
	}
	if question := query.Questions[0]; question.Type == dnsmessage.TypeA {
		for _, address := range addresses {
			reply.Answers = append(reply.Answers, dnsmessage.Resource{
				Header: dnsmessage.ResourceHeader{Name: question.Name, Class: dnsmessage.ClassINET, TTL: 1},
				Body:   &dnsmessage.AResource{A: address.As4()},
			})
		}
	}
	return reply
}
