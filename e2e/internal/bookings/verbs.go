package bookings

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"

	corev1 "k8s.io/api/core/v1"
	extenderv1 "k8s.io/kube-scheduler/extender/v1"
)

// Extender is the URL of an extender, to call as a scheduler would.
type Extender string

// Filter returns the nodes that the extender accepts for a pod.
func (e Extender) Filter(ctx context.Context, pod *corev1.Pod, nodes []string) ([]string, error) {
	result, err := post[extenderv1.ExtenderFilterResult](ctx, string(e)+"/filter", extenderv1.ExtenderArgs{Pod: pod, NodeNames: &nodes})
	if err != nil {
		return nil, err
	}
	if result.Error != "" {
		return nil, errors.New(result.Error)
	}
	return *result.NodeNames, nil
}

// Bind has the extender bind a pod.
func (e Extender) Bind(ctx context.Context, pod *corev1.Pod, node string) error {
	args := extenderv1.ExtenderBindingArgs{PodNamespace: pod.Namespace, PodName: pod.Name, PodUID: pod.UID, Node: node}
	result, err := post[extenderv1.ExtenderBindingResult](ctx, string(e)+"/bind", args)
	if err == nil && result.Error != "" {
		return errors.New(result.Error)
	}
	return err
}

func post[Result, Args any](ctx context.Context, url string, args Args) (result Result, err error) {
	body, err := json.Marshal(args)
	if err != nil {
		return result, err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, url, bytes.NewReader(body))
	if err != nil {
		return result, err
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return result, err
	}
	defer response.Body.Close()
	if body, err = io.ReadAll(response.Body); err != nil {
		return result, err
	}
	if response.StatusCode != http.StatusOK {
		return result, fmt.Errorf("%s answers %s: %s", url, response.Status, body)
	}
	return result, json.Unmarshal(body, &result)
}
